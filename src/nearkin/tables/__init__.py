"""Tables: reading and writing files, the kinds of columns, and their encodings."""
