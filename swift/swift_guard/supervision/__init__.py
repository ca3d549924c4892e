"""Ending a job that has failed, and saying why: signals, hangs and crash reports."""
