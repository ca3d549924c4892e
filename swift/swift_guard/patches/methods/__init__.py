"""Training methods"""
