"""Prove a job on its own ranks, devices and kernels."""
