"""Joining tables: each row of one with its nearest rows in another."""
