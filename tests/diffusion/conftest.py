import shutil
from pathlib import Path

import pytest

import rbln_cli


@pytest.fixture
def own_pipeline(pipeline, tmp_path):
    return lambda name: Path(shutil.copytree(pipeline(name), tmp_path / name))


@pytest.fixture(scope="session")
def painter(pipeline, recipe):
    """Loads a tiny pipeline by its name, compiled once for each set of keys, or by its folder."""
    known = {}

    def load(model, threads=2, device="cpu", **keys):
        key = repr((model, keys))
        if key not in known or not isinstance(model, str):
            source = pipeline(model) if isinstance(model, str) else model
            known[key] = rbln_cli.compile(recipe(source, **keys)).path
        options = {"device": device} if keys.get("target") == "cuda" else {"threads": threads}
        return rbln_cli.load(known[key], progress=rbln_cli.Progress(), **options)

    return load
