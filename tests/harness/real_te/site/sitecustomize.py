"""Prepare the import of the real Transformer Engine. Python runs this file at start-up."""

import tests.harness.real_te.loader  # noqa: F401
