"""Hangs, crashes and pre-emption"""
