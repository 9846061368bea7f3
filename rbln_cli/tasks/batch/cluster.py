"""Runs a batch file on Ray Data, with one engine in each actor.

One task on this machine streams the file in chunks. Each chunk is a block of its own, so Ray hands
it to one actor, runs it again if that actor dies, and gives the results back in order.
"""

import logging
import os
import pickle
import socket
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rbln_cli import platform, targets
from rbln_cli.artifact.reader import Artifact
from rbln_cli.errors import RblnError
from rbln_cli.progress import Progress
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.batch.journal import fingerprint
from rbln_cli.tasks.batch.lines import MAX_LINE_CHARACTERS, Line, read_lines
from rbln_cli.tasks.batch.run import LineResult, run_lines
from rbln_cli.textfile import as_text

LOCAL = "local"
# A chunk is long enough that the rows left idle at its end cost little.
CHUNK_BATCHES, MAX_CHUNK_LINES, CHUNK_CHARACTERS = 16, 256, 4 << 20
MAX_THREADS = 8  # in an actor, by default: more actors scale better than more threads
CONNECT_SECONDS = 10
RETRIES = 5  # of a chunk whose actor has died
QUEUED_BYTES_PER_ACTOR = 8 << 20
LOCAL_STORE_BYTES = 512 << 20


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker is sent. Paths are this machine's, and must mean the same there."""

    load: Callable[..., LoadedModel[Any]]
    ref: str
    digest: str
    options: targets.RuntimeOptions
    directory: Path
    folder: Path
    flags: Mapping[str, Any]


class Worker:
    """A Ray actor. It loads on its first chunk, so that a failure comes back as a result."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._model: LoadedModel[Any] | None = None

    def __call__(self, block: Mapping[str, Any]) -> dict[str, list[bytes]]:
        return {
            "chunk": [pickle.dumps(self._run_chunk(*pickle.loads(one))) for one in block["chunk"]]
        }

    def _run_chunk(self, index: int, lines: list[Line]) -> tuple[int, list[LineResult] | str]:
        spec = self._spec
        try:
            self._model = self._model or self._load()
            results = run_lines(self._model, iter(lines), spec.folder, spec.flags, self._defaults)
            return index, list(results)
        except (RblnError, OSError) as error:
            return index, f"a worker on {platform.host_name()} cannot run this batch: {error}"

    def _load(self) -> LoadedModel[Any]:
        spec = self._spec
        with suppress(OSError):
            os.chdir(spec.directory)
        if not (spec.ref.startswith("hf:") or Path(spec.ref).is_dir()):
            raise RblnError(f"it has no {spec.ref}; share that path, or push it and use an hf: REF")
        model = spec.load(spec.ref, **vars(spec.options))
        if fingerprint(model.artifact) != spec.digest:
            raise RblnError(f"its {spec.ref} is not the same artifact as this machine's; copy it")
        self._defaults = model.prepare_defaults(model.parse(spec.flags))
        return model


@contextmanager
def _connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    options: dict[str, Any] = {}
    if address == LOCAL:
        options = {"num_cpus": platform.physical_cores(), "include_dashboard": False}
        options |= {"object_store_memory": LOCAL_STORE_BYTES, "_node_ip_address": "127.0.0.1"}
    elif "://" in address:
        raise RblnError("Ray Data cannot run over a client link; give HOST:PORT, auto or local")
    try:
        if address not in (LOCAL, "auto"):  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise RblnError(
            f"cannot reach Ray at '{address}': {cause}; give the HOST:PORT of a cluster that this "
            "machine is a node of, or local"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_cluster(
    address: str,
    artifact: Artifact,
    spec: WorkerSpec,
    source: tuple[Path, int] | Iterator[Line],
    workers: int | None,
    progress: Progress,
) -> Generator[LineResult, None, None]:
    """`source` is a file and its last line to skip; or a pipe's lines, which are saved first,
    since Ray may have to read them twice."""
    import ray

    with ExitStack() as stack:
        if not isinstance(source, tuple):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            source = _save_lines(source, folder), 0
        stack.enter_context(_connected(address))
        resources, options, max_workers = _placement(artifact, spec.options)
        workers = min(workers or max_workers, max_workers)
        progress.note(f"Running on Ray, with {workers} worker{'s' if workers > 1 else ''}")
        manifest = artifact.manifest
        batch = manifest.decoder or manifest.text
        size = min(MAX_CHUNK_LINES, CHUNK_BATCHES * (batch.batch_size if batch else 1))
        _configure(workers)
        dataset = _chunks(source[0].resolve(), source[1], size).map_batches(
            Worker,
            fn_constructor_args=[replace(spec, options=options)],
            compute=ray.data.ActorPoolStrategy(size=workers),
            ray_remote_args_fn=lambda: {"max_task_retries": RETRIES},
            **resources,
        )
        blocks = iter(dataset.iter_batches(batch_size=None, prefetch_batches=0))
        stack.callback(blocks.close)  # left to the collector, it would start another cluster
        chunks = (pickle.loads(one) for block in blocks for one in block["chunk"])
        try:
            for expected, (index, results) in enumerate(chunks):
                assert index == expected
                if isinstance(results, str):
                    raise RblnError(results)
                yield from results
        except ray.exceptions.RayActorError:
            raise RblnError(
                f"a worker died {RETRIES + 1} times on the same lines, perhaps for want of memory; "
                "lower --workers, and continue with --resume"
            ) from None


def _save_lines(lines: Iterator[Line], folder: Path) -> Path:
    """Each line keeps its number, and a line past the limit is written past it again."""
    path, last = folder / "input.jsonl", 0
    with path.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for number, text in lines:
            print("\n" * (number - last - 1), end="", file=file)
            print(text or "?" * (MAX_LINE_CHARACTERS + 1), file=file)
            last = number
    return path


def _placement(
    artifact: Artifact, options: targets.RuntimeOptions
) -> tuple[dict[str, Any], targets.RuntimeOptions, int]:
    """What an actor needs of Ray, the options that it loads with, and how many actors fit."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    name = targets.find(artifact.manifest.target).resource
    count = artifact.manifest.recipe.get("num_devices") or 1
    if name == "CPU":
        if options.threads is None:
            cores = [int(node[name]) for node in nodes if node.get(name, 0) >= 1]
            options = replace(options, threads=min([MAX_THREADS, *cores]))
        count = max(1, options.threads or 1)
    elif options.device == "cpu":
        name = "CPU"
    if not (max_workers := sum(int(node.get(name, 0)) // count for node in nodes)):
        way = "lower --threads" if name == "CPU" else "add one that has"
        raise RblnError(f"a worker needs {count} {name}, which no node of the cluster has; {way}")
    key = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(name)
    resources = {key: count} if key else {"resources": {name: count}}
    return resources, options, max_workers


def _configure(workers: int) -> None:
    from ray.data import DataContext, ExecutionResources

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args_fn` is deprecated")
    context = DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = context.target_min_block_size = 1
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ExecutionResources.for_limits(
        object_store_memory=workers * QUEUED_BYTES_PER_ACTOR
    )


def _chunks(path: Path, after: int, size: int) -> Any:
    import ray

    def read(_: object) -> Iterator[dict[str, list[bytes]]]:
        with as_text(path.open("rb")) as stream:
            lines = (line for line in read_lines(stream) if line.number > after)
            for chunk in enumerate(_grouped(lines, size)):
                yield {"chunk": [pickle.dumps(chunk)]}

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.data.from_items([0]).map_batches(read, num_cpus=0, label_selector=here)


def _grouped(lines: Iterator[Line], size: int) -> Iterator[list[Line]]:
    chunk: list[Line] = []
    characters = 0
    for line in lines:
        chunk.append(line)
        characters += len(line.text or "")
        if len(chunk) == size or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
