"""Checkpoints and resuming"""
