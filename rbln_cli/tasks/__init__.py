"""What users do with a loaded artifact. The commands and the Python API share all of it."""
