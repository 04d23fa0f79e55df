import collections
import random
import sys

import pytest

from object_store import variables_for
from ranks import close_pools
from shardwright._cli import main


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="run all cases of the long sweeps")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keeps a seeded sample of each long sweep."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sweep")) and not config.getoption("sweeps"):
            sweeps[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    left_out = set()
    for (name, count), cases in sweeps.items():
        left_out.update(random.Random(name).sample(cases, max(len(cases) - count, 0)))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionfinish():
    close_pools()


@pytest.fixture(scope="session", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(tmp_path_factory.mktemp("tokens")))
        # Unless a test starts a store, an address reaches only a closed port of this host.
        for name, value in variables_for("http://127.0.0.1:9").items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Runs the command in this process."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shardwright", *map(str, words)])
        return main.main()

    return run
