"""Leaves some cases of a slow test to `scripts/test --full`."""

import pytest


def only_full(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.full)
