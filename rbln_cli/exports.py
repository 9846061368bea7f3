"""The public names of the package `rbln_cli`."""

from rbln_cli.api import compile, load, push
from rbln_cli.compiler.pipeline import Outcome
from rbln_cli.engine.reply import Completion
from rbln_cli.errors import ArtifactError, PromptTooLongError, RblnError, RecipeError, RequestError
from rbln_cli.hub.push import Pushed
from rbln_cli.progress import Progress
from rbln_cli.tasks.answer import Answerer
from rbln_cli.tasks.base.conversation import Chat
from rbln_cli.tasks.base.encoder import Encoded
from rbln_cli.tasks.base.generator import Stream
from rbln_cli.tasks.base.request import Request
from rbln_cli.tasks.chat import Forward, Model
from rbln_cli.tasks.classify import Classifier
from rbln_cli.tasks.depth import DepthEstimator
from rbln_cli.tasks.embed import Embedder
from rbln_cli.tasks.fill_mask import MaskFiller
from rbln_cli.tasks.retrieve import Retriever
from rbln_cli.tasks.summarize import Summarizer
from rbln_cli.version import __version__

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
