"""Checks that run before a job is started."""
