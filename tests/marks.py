import pytest


def exhaustive(*values):
    """Further values of a test's parameter, which only `--exhaustive` runs."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]
