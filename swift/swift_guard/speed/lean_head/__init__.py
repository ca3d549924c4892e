"""The loss without all the logits: see docs/performance.md."""
