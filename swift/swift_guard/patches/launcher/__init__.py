"""The launcher"""
