"""Keep a test's own wrappers from looking like a plugin, for which several patches step aside."""


def count_as_upstream(file):
    """Call this in the rank, with the `__file__` of the wrappers."""
    from swift_guard.patching import user_code

    is_known = user_code.is_known
    user_code.is_known = lambda other: other == file or is_known(other)
