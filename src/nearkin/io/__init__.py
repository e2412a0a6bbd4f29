"""Reading and writing the user's data files."""
