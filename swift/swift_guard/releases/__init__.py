"""Releases that do not work together"""
