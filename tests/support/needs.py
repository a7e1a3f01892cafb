"""A missing engine or tool skips a test on a laptop, and fails it in CI."""

import importlib.util
import os
import shutil

import pytest


def need(present, what):
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must have {what}")
    pytest.skip(f"needs {what}")


def need_module(name):
    need(importlib.util.find_spec(name), f"the {name} package (run `make setup`)")


def need_program(name):
    need(shutil.which(name), f"the {name} program")
