"""Check a job and estimate its memory, without weights or an accelerator."""
