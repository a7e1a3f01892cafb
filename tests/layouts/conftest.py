import warnings

import pytest

import itw


@pytest.fixture
def four(pools, tmp_path):
    """Runs a function on four workers."""

    def run(function, timeout=120):
        def showing_warnings():
            with warnings.catch_warnings():  # Or a worker would show each only in its first test.
                warnings.simplefilter("always", itw.ItwWarning)
                return function()

        try:
            return pools[4].run(showing_warnings, tmp_path, timeout)
        finally:
            run.output = pools[4].output

    return run
