"""The reference model of DPO and KTO."""
