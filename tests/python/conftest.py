import sys

import pytest

from ranks import close_pools
from shardwright._cli import main


def pytest_sessionfinish():
    close_pools()


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(tmp_path_factory.mktemp("tokens")))
        yield


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Runs the command in this process."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shardwright", *map(str, words)])
        return main.main()

    return run
