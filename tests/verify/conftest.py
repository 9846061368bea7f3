import functools

import pytest


@pytest.fixture
def load(load):
    """The models are tiny, and a second thread would only spin beside torch."""
    return functools.partial(load, threads=1)
