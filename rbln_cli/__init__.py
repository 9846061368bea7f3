"""Compile transformers models from YAML recipes, and run them.

    import rbln_cli

    with rbln_cli.load(rbln_cli.compile("smolvlm.yaml")) as model:
        print(model.generate("What is this?", images=["cat.jpg"]).text)

Names are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rbln_cli.errors import ArtifactError, PromptTooLongError, RblnError, RecipeError, RequestError
from rbln_cli.version import __version__

if TYPE_CHECKING:
    from rbln_cli.api import compile, load, push
    from rbln_cli.compiler.pipeline import Outcome
    from rbln_cli.engine.reply import Completion
    from rbln_cli.hub.push import Pushed
    from rbln_cli.progress import Progress
    from rbln_cli.tasks.base.conversation import Chat
    from rbln_cli.tasks.base.encoder import Encoded
    from rbln_cli.tasks.base.request import Request
    from rbln_cli.tasks.chat import Forward, Model, Stream
    from rbln_cli.tasks.depth import DepthEstimator
    from rbln_cli.tasks.embed import Classifier, Embedder
    from rbln_cli.tasks.retrieve import Retriever
    from rbln_cli.tasks.spans import Answerer, MaskFiller
    from rbln_cli.tasks.summarize import Summarizer

_HOMES = {
    "compile": "api",
    "load": "api",
    "push": "api",
    "Chat": "tasks.base.conversation",
    "Completion": "engine.reply",
    "Forward": "tasks.chat",
    "Model": "tasks.chat",
    "Outcome": "compiler.pipeline",
    "Progress": "progress",
    "Pushed": "hub.push",
    "Request": "tasks.base.request",
    "Stream": "tasks.chat",
    "Answerer": "tasks.spans",
    "Classifier": "tasks.embed",
    "DepthEstimator": "tasks.depth",
    "Embedder": "tasks.embed",
    "Encoded": "tasks.base.encoder",
    "MaskFiller": "tasks.spans",
    "Retriever": "tasks.retrieve",
    "Summarizer": "tasks.summarize",
}

__all__ = [
    "Answerer",
    "ArtifactError",
    "Chat",
    "Classifier",
    "Completion",
    "DepthEstimator",
    "Embedder",
    "Encoded",
    "Forward",
    "MaskFiller",
    "Model",
    "Outcome",
    "Progress",
    "PromptTooLongError",
    "Pushed",
    "RblnError",
    "RecipeError",
    "Request",
    "RequestError",
    "Retriever",
    "Stream",
    "Summarizer",
    "__version__",
    "compile",
    "load",
    "push",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
