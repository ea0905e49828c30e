import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """One for the whole run: each parallel worker's folder is inside the run's."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWFP_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "shared-cache"))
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
