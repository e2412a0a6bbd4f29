"""What `graph` and `lsh` share: scoring by byte codes, re-ranking, and calibration."""
