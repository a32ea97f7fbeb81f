import shutil

import pytest

from msdf.tracking.store import prepare_sqlite


@pytest.fixture(scope="session")
def new_store(tmp_path_factory):
    """Puts an empty SQLite store at a path, without another migration, and gives its URI."""
    prepare_sqlite(empty := tmp_path_factory.mktemp("store") / "empty.db")
    return lambda path: f"sqlite:///{shutil.copy(empty, path)}"
