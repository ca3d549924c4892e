"""Where the repository keeps a patch's source and its regression test."""

from swift_guard.patching import catalogue


def source_of(patch: str) -> str:
    """Return the path of a patch's source, relative to the repository."""
    return f'swift/swift_guard/{catalogue.source_file(patch)}'


def regression_test_of(patch: str) -> str:
    """Return the path of a patch's regression test, relative to the repository."""
    feature, file = catalogue.source_file(patch).split('/')
    return f'tests/{feature}/test_{file}'
