"""Which rows an evaluation scores, and with what weight."""
