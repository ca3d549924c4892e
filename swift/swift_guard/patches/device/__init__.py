"""Device placement"""
