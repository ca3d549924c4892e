"""Flags"""
