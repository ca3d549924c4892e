"""Preparing datasets once and handing them over: see docs/datasets.md."""
