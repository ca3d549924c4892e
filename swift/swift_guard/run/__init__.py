"""The files in a run's folder, and how to find that folder and its checkpoints.

One feature writes each file, and others read it, as do `swift-guard why` and `swift-guard report`. docs/settings.md
describes the formats.
"""
