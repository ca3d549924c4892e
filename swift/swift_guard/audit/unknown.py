"""The error for a fact that no file gives."""


class Unknown(Exception):
    """A fact about a job cannot be read. The message completes "These faults were not checked, because ..."."""
