import sys

import pytest

from tests.support.trackers import STORES, need_tracker, offline_environment


@pytest.fixture(scope="package", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_environment(tmp_path_factory.mktemp("trackers")).items():
            patch.setenv(name, value)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture
def savedir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "my logs é"


@pytest.fixture(params=STORES)
def store(request, savedir):
    need_tracker(request.param, savedir)
    return request.param
