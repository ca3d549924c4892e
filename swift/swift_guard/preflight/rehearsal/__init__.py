"""Run a job with a shrunken model on CPU ranks."""
