import tests.harness.real_te.loader  # noqa: F401
