"""The index: validation, ids, edits, duplicate rows and ties, around any algorithm."""
