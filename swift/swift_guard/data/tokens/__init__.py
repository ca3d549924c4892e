"""Tokenising each row once."""
