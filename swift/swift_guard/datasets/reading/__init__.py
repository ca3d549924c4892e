"""The reader of local dataset files."""
