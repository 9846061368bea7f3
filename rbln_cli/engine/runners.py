"""Chooses the runner that an artifact's modules need, over a target's executor."""

from rbln_cli.artifact.memory import PoolShape
from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.encoder import GraphEncoder, GraphSeq2Seq
from rbln_cli.engine.engine import Engine
from rbln_cli.engine.executor import Executor
from rbln_cli.engine.protocols import BaseRunner


def make_runner(executor: Executor, artifact: Artifact, pools: list[PoolShape]) -> BaseRunner:
    manifest = artifact.manifest
    match manifest.runner:
        case "engine":
            assert manifest.decoder
            return Engine(executor, manifest.decoder, pools)
        case "diffuser":
            from rbln_cli.engine.diffuser import GraphDiffuser

            assert manifest.diffusion
            return GraphDiffuser(executor, manifest.diffusion)
        case "seq2seq":
            return GraphSeq2Seq(executor, artifact)
        case "encoder":
            return GraphEncoder(executor, artifact)
