"""Fixes that make Megatron train and save the same model that transformers loads."""
