"""How fast a job goes, and which rank holds it back: see docs/speed-of-a-run.md."""
