"""Saving, choosing and loading checkpoints."""
