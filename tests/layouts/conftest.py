import pytest


@pytest.fixture
def four(pools, tmp_path):
    """Runs a function on four workers."""

    def run(function, timeout=120):
        try:
            return pools[4].run(function, tmp_path, timeout)
        finally:
            run.output = pools[4].output

    return run
