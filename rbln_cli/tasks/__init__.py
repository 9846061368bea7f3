"""The registry of tasks. Each is one file here, which holds its model class and its `TASK` record.

A task's file is imported only when it is used.
"""

from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    from collections.abc import Iterator

    from rbln_cli.engine.job import Floats
    from rbln_cli.tasks.answer import Answerer
    from rbln_cli.tasks.base.task import Task
    from rbln_cli.tasks.chat import Model
    from rbln_cli.tasks.classify import Classifier
    from rbln_cli.tasks.depth import DepthEstimator
    from rbln_cli.tasks.fill_mask import MaskFiller
    from rbln_cli.tasks.rerank import Reranker
    from rbln_cli.tasks.retrieve import Retriever
    from rbln_cli.tasks.summarize import Summarizer
    from rbln_cli.tasks.tag import Tagger
    from rbln_cli.tasks.text_to_image import ImageGenerator

    class AnyModel(  # type: ignore[misc]
        Model,
        Classifier,
        Retriever,
        MaskFiller,
        Answerer,
        DepthEstimator,
        Summarizer,
        Reranker,
        Tagger,
        ImageGenerator,
    ):
        """What a type checker sees of a model whose task is known only once its artifact is open.
        It has every task's methods; at run time, another task's method raises a RequestError."""

        def run(self, **fields: Any) -> Any: ...

        def classify(self, *arguments: Any, **options: Any) -> Floats: ...

        def run_batch(self, requests: Any, **defaults: Any) -> Iterator[Any]: ...


TaskName = Literal[
    "chat",
    "embed",
    "fill-mask",
    "answer",
    "classify",
    "retrieve",
    "summarize",
    "depth",
    "rerank",
    "tag",
    "text-to-image",
]
TASK_NAMES: tuple[str, ...] = get_args(TaskName)


def find_task(name: str, has_labels: bool = False) -> "Task":
    """A model classifies with labels of its own, or else with those of each request."""
    match name:
        case "chat":
            from rbln_cli.tasks.chat import TASK
        case "embed":
            from rbln_cli.tasks.embed import TASK
        case "fill-mask":
            from rbln_cli.tasks.fill_mask import TASK
        case "answer":
            from rbln_cli.tasks.answer import TASK
        case "classify" if has_labels:
            from rbln_cli.tasks.classify_text import TASK
        case "classify":
            from rbln_cli.tasks.classify import TASK
        case "retrieve":
            from rbln_cli.tasks.retrieve import TASK
        case "summarize":
            from rbln_cli.tasks.summarize import TASK
        case "depth":
            from rbln_cli.tasks.depth import TASK
        case "rerank":
            from rbln_cli.tasks.rerank import TASK
        case "tag":
            from rbln_cli.tasks.tag import TASK
        case "text-to-image":
            from rbln_cli.tasks.text_to_image import TASK
        case _:
            raise KeyError(name)
    return TASK
