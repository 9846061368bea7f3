import functools
import gc
import importlib.util
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import rbln_cli

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")
os.environ.pop("RBLN_ARTIFACT", None)
os.environ.pop("RBLN_API_KEY", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would parse the package again
gc.set_threshold(50_000)  # torch and transformers make a full collection slow
# A shell's background job ignores Ctrl-C, and so would the commands that these tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # its kernels then run in numpy; read on its first import

if extension := os.environ.get("RBLN_TEST_EXTENSION"):  # another build: emulated, or sanitized
    spec = importlib.util.spec_from_file_location("rbln_cli.targets.cpu._native", extension)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

RECIPE = {"max_seq_len": 256, "prefill_chunk_size": 16, "kvcache_block_size": 4, "target": "cpu"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not is_isolated():
        pytest.skip("make test-isolated runs it")


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.fixture(scope="session", autouse=True)
def quiet_and_elsewhere(tmp_path_factory):
    """Commands remember things under the current directory, which must not be the checkout."""
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's shared checkpoint. To change one, take `own_checkpoint`."""
    from tests import tiny

    return functools.cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """A tiny diffusers pipeline's shared folder."""
    from tests.diffusion import pipelines

    return functools.cache(lambda name: pipelines.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return lambda family: Path(shutil.copytree(checkpoint(family), tmp_path / family))


@pytest.fixture(scope="session")
def reference(checkpoint):
    from tests import tiny

    return functools.cache(lambda family: tiny.load_reference(checkpoint(family)))


@pytest.fixture(scope="session")
def recipe(checkpoint, tmp_path_factory):
    """Writes a recipe for a family's name or a checkpoint's folder."""
    folder, numbers = tmp_path_factory.mktemp("recipes"), itertools.count()

    def write(model, **keys):
        path = folder / f"recipe{next(numbers)}.yaml"
        source = checkpoint(model) if isinstance(model, str) else model
        keys = RECIPE | {"model": source, "output": path.stem} | keys
        path.write_text(json.dumps(keys, default=str))
        return path

    return write


@pytest.fixture(scope="session")
def artifact(recipe):
    """Compiles once for each family and set of keys. To change one, take `own_artifact`."""
    known = {}

    def compiled(model, **keys):
        key = json.dumps([model, keys], default=str, sort_keys=True)
        if key not in known or not isinstance(model, str):
            known[key] = rbln_cli.compile(recipe(model, **keys)).path
        return known[key]

    return compiled


@pytest.fixture
def own_artifact(artifact, tmp_path):
    return lambda model, **keys: Path(shutil.copytree(artifact(model, **keys), tmp_path / "copy"))


@pytest.fixture(scope="session")
def load(artifact):
    return lambda model, threads=2, **keys: rbln_cli.load(artifact(model, **keys), threads=threads)


@pytest.fixture(scope="session")
def rbln():
    """Runs the real command in a new process, and checks its exit status."""

    def run(*arguments, status=0, input=b"", **options):
        command = [sys.executable, "-m", "rbln_cli", *map(str, arguments)]
        done = subprocess.run(command, input=input, capture_output=True, timeout=600, **options)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def notes():
    class Notes(rbln_cli.Progress, list):
        note = list.append

    return Notes()
