"""Rows as float32 or as byte codes, on which distances are cheap to bound or estimate."""
