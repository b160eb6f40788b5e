import pytest

from benchmarks.support.versions import RELEASES, from_history


@pytest.fixture(scope="session")
def last_release():
    with from_history(RELEASES["0.2.0"]) as version:
        yield version


@pytest.fixture(scope="session")
def first_release():
    """It is run only to store data, which every later release must open."""
    with from_history(RELEASES["0.1.0"]) as version:
        yield version
