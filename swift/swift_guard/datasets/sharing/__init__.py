"""Preparing datasets on one rank and handing them over: see docs/datasets.md."""
