"""Detecting how a text file or a sheet is written: its delimiter, header, decimals and dates."""
