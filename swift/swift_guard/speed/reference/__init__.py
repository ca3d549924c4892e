"""The reference model and the losses of DPO and KTO."""
