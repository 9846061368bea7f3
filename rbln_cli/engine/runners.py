"""Chooses the runner that an artifact's modules need, over a target's executor."""

from rbln_cli.artifact.memory import PoolShape
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.encoder import GraphEncoder, GraphSeq2Seq
from rbln_cli.engine.engine import Engine
from rbln_cli.engine.executor import Executor
from rbln_cli.engine.protocols import BaseRunner


def make_runner(executor: Executor, artifact: Artifact, pools: list[PoolShape]) -> BaseRunner:
    decoder, text = artifact.manifest.decoder, artifact.manifest.text
    if decoder and not text:
        return Engine(executor, decoder, pools)
    return (GraphSeq2Seq if decoder else GraphEncoder)(executor, artifact)
