import gc
import os
import signal
from itertools import groupby
from pathlib import Path

import pytest


def pytest_configure():
    # A shell's background job ignores SIGINT, and the tests of Ctrl-C would then wait for hours.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A few evenly spread cases of each sweep stay quick. The others are marked `long`, before `-m` selects."""
    sweeps = sorted((item for item in items if item.get_closest_marker("sweep")), key=_test_of)
    for _, group in groupby(sweeps, _test_of):
        cases = list(group)
        (count,) = cases[0].get_closest_marker("sweep").args or (1,)
        quick = {(2 * number + 1) * len(cases) // (2 * count) for number in range(count)}
        for case in [case for index, case in enumerate(cases) if index not in quick]:
            case.add_marker(pytest.mark.long)


def pytest_collection_finish():
    """The garbage collector would take a tenth of the time, on the imported libraries and on IR that is still live."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 5)


def _test_of(item):
    return item.path, item.originalname


@pytest.fixture(scope="session", autouse=True)
def shared_compiles(tmp_path_factory, worker_id):
    """A run's workers share a cache, and LLVM's work. So do several runs that name one LOWFP_TEST_FOLDER."""
    from kept_objects import kept

    from lowfp_compiler.codegen import native

    base = tmp_path_factory.getbasetemp()
    folder = Path(os.environ.get("LOWFP_TEST_FOLDER") or (base if worker_id == "master" else base.parent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWFP_CACHE_DIR", str(folder / "shared-cache"))
        patch.setattr(native, "_object", kept(native._object))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("LOWFP_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def from_hub():
    """Fetches with one of the hub module's functions. An unreachable hub skips the test, except in CI."""
    from lowfp_compiler import LowfpError

    def fetch(find, *arguments):
        try:
            return find(*arguments)
        except LowfpError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"the model hub is unreachable: {error}")

    return fetch
