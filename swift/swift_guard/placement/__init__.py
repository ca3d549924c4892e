"""Which accelerator a rank uses, and keeping its tensors and threads there."""
