"""Compile transformers models from YAML recipes, and run them.

    import rbln_cli

    with rbln_cli.load(rbln_cli.compile("smolvlm.yaml")) as model:
        print(model.generate("What is this?", images=["cat.jpg"]).text)

Most names are imported on first use, so that commands start quickly.
"""

from typing import TYPE_CHECKING

from rbln_cli.errors import ArtifactError, PromptTooLongError, RblnError, RecipeError, RequestError
from rbln_cli.progress import Progress
from rbln_cli.version import __version__

if TYPE_CHECKING:
    from rbln_cli.api import compile, load, push
    from rbln_cli.compiler.pipeline import Outcome
    from rbln_cli.engine.completion import Completion
    from rbln_cli.engine.markup.parser import Reasoning
    from rbln_cli.engine.reply_stream import ToolCall
    from rbln_cli.hub.push import Pushed
    from rbln_cli.tasks.answer import Answerer
    from rbln_cli.tasks.base.conversation import Chat
    from rbln_cli.tasks.base.encoder import Encoded
    from rbln_cli.tasks.base.request import Request
    from rbln_cli.tasks.base.streams import AsyncStream, Stream
    from rbln_cli.tasks.chat import Forward, Model
    from rbln_cli.tasks.classify import Classifier
    from rbln_cli.tasks.classify_text import TextClassifier
    from rbln_cli.tasks.depth import DepthEstimator
    from rbln_cli.tasks.embed import Embedder
    from rbln_cli.tasks.fill_mask import MaskFiller
    from rbln_cli.tasks.rerank import Reranker
    from rbln_cli.tasks.retrieve import Retriever
    from rbln_cli.tasks.summarize import Summarizer
    from rbln_cli.tasks.tag import Tagger
    from rbln_cli.tasks.text_to_image import ImageGenerator

__all__ = [
    "Answerer",
    "ArtifactError",
    "AsyncStream",
    "Chat",
    "Classifier",
    "Completion",
    "DepthEstimator",
    "Embedder",
    "Encoded",
    "Forward",
    "ImageGenerator",
    "MaskFiller",
    "Model",
    "Outcome",
    "Progress",
    "PromptTooLongError",
    "Pushed",
    "RblnError",
    "Reasoning",
    "RecipeError",
    "Request",
    "RequestError",
    "Reranker",
    "Retriever",
    "Stream",
    "Summarizer",
    "Tagger",
    "TextClassifier",
    "ToolCall",
    "__version__",
    "compile",
    "load",
    "push",
]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        match name:
            case "compile" | "load" | "push":
                import rbln_cli.api as module
            case "Outcome":
                import rbln_cli.compiler.pipeline as module
            case "Completion":
                import rbln_cli.engine.completion as module
            case "Pushed":
                import rbln_cli.hub.push as module
            case "Answerer":
                import rbln_cli.tasks.answer as module
            case "Chat":
                import rbln_cli.tasks.base.conversation as module
            case "Encoded":
                import rbln_cli.tasks.base.encoder as module
            case "AsyncStream" | "Stream":
                import rbln_cli.tasks.base.streams as module
            case "Reasoning":
                import rbln_cli.engine.markup.parser as module
            case "ToolCall":
                import rbln_cli.engine.reply_stream as module
            case "Request":
                import rbln_cli.tasks.base.request as module
            case "Forward" | "Model":
                import rbln_cli.tasks.chat as module
            case "Classifier":
                import rbln_cli.tasks.classify as module
            case "DepthEstimator":
                import rbln_cli.tasks.depth as module
            case "Embedder":
                import rbln_cli.tasks.embed as module
            case "MaskFiller":
                import rbln_cli.tasks.fill_mask as module
            case "Retriever":
                import rbln_cli.tasks.retrieve as module
            case "Summarizer":
                import rbln_cli.tasks.summarize as module
            case "Reranker":
                import rbln_cli.tasks.rerank as module
            case "Tagger":
                import rbln_cli.tasks.tag as module
            case "TextClassifier":
                import rbln_cli.tasks.classify_text as module
            case "ImageGenerator":
                import rbln_cli.tasks.text_to_image as module
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(module, name)
