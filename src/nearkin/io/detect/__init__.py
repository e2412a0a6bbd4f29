"""Working out how a text file or a sheet is laid out: its delimiter, header and number format."""
