"""Gradients and the optimizer"""
