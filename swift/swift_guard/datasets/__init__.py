"""Datasets, and the cache that their stages share."""
