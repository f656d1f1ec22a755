import tests.support.cuda  # noqa: F401
