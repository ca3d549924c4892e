"""Keep a test's own wrappers from looking like a plugin, for which several patches step aside."""


def count_as_upstream(file):
    """Make the patches treat this file's functions as upstream's. Call it in a rank, with the wrappers' `__file__`."""
    from swift_guard.patching import user_code

    is_known = user_code.is_known
    user_code.is_known = lambda other: other == file or is_known(other)
