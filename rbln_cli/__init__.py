"""Compile transformers models from YAML recipes, and run them.

    import rbln_cli

    with rbln_cli.load(rbln_cli.compile("smolvlm.yaml")) as model:
        print(model.generate("What is this?", images=["cat.jpg"]).text)

exports.py lists the public names. They are imported on first use, so that commands start quickly.
"""

from typing import TYPE_CHECKING

from rbln_cli.errors import (  # noqa: F401
    ArtifactError,
    PromptTooLongError,
    RblnError,
    RecipeError,
    RequestError,
)
from rbln_cli.progress import Progress  # noqa: F401
from rbln_cli.version import __version__  # noqa: F401

if TYPE_CHECKING:
    from rbln_cli.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in ("compile", "load", "push"):
            from rbln_cli import api

            return getattr(api, name)
        if name[:1].isupper() or name == "__all__":
            from rbln_cli import exports

            return getattr(exports, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
