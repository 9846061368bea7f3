"""Maps whatever huggingface_hub raises to one line that says what to do."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rbln_cli.errors import ArtifactError, RblnError, RecipeError
from rbln_cli.hub.cache import Location

# We fetch a checkpoint or an adapter, and pull or push an artifact.
Action = Literal["fetch", "pull", "push"]
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
WITHOUT_XET = "set HF_HUB_DISABLE_XET=1 to use plain HTTP"


class UnreachableError(RecipeError):
    """The files cannot be downloaded now. Nothing was refused, so a cached copy may be used."""


@contextmanager
def hub_errors(location: Location, action: Action) -> Iterator[None]:
    """Wraps calls of huggingface_hub. Keep our own code outside, since everything is caught."""
    from huggingface_hub.utils import logging

    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # the transports, HTTP and Xet, share no base class
        raise _translate(error, location, action) from None


def _translate(raised: Exception, location: Location, action: Action) -> RblnError:
    from huggingface_hub import errors

    name = location.name
    refusal = RecipeError if action == "fetch" else ArtifactError
    outage = ArtifactError if action == "push" else UnreachableError
    licence = f"accept its licence at https://huggingface.co/{name}, then {LOG_IN}"

    # The name of a checkpoint may be a mistyped path.
    if action == "fetch" and isinstance(raised, errors.HFValidationError):
        return refusal(f"{name} is neither a folder here nor a hub id like org/name")
    if action == "fetch" and type(raised) is errors.RepositoryNotFoundError:  # not GatedRepoError
        return refusal(
            f"{name} is not a folder here, and the hub refused it (HTTP "
            f"{raised.response.status_code}). Check the name. If the model is gated or "
            f"private, {licence}"
        )

    cause = _root_cause(raised)
    if isinstance(cause, errors.GatedRepoError):
        return refusal(f"{name} is gated: {licence}")
    if isinstance(cause, errors.RevisionNotFoundError):
        return refusal(
            f"{name} has no revision '{location.revision or 'main'}'; name one of its branches, "
            "tags or commits"
        )
    transfer = "upload" if action == "push" else "download"
    failed = f"the {transfer} of {name} failed: {_redacted(cause)}"
    # Xet raises built-in exceptions, so only the traceback tells its failures from others.
    if any("xet" in frame.f_code.co_name for frame, _ in traceback.walk_tb(raised.__traceback__)):
        return outage(f"{failed}; check the network and the disk, or {WITHOUT_XET}")
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status == 429:
            advice = "the hub is limiting requests, so wait and try again"
            return outage(f"{failed} (HTTP {status}); {advice}")
        if status >= 500:
            return outage(f"{failed} (HTTP {status}); check the network and try again")
        return refusal(f"{failed} (HTTP {status}); {_advice(name, action, status)}")
    if _is_transport_error(cause):
        return outage(f"{failed}; check the network and try again")
    return refusal(f"{failed}; check the disk and the network, and try again")


def _root_cause(error: Exception) -> Exception:
    """huggingface_hub wraps a refusal in errors of its own, which blame the network."""
    from huggingface_hub.errors import HfHubHTTPError

    while isinstance(error.__cause__, Exception):
        if isinstance(error, HfHubHTTPError) or _is_transport_error(error):
            break
        error = error.__cause__
    return error


def _is_transport_error(error: Exception) -> bool:
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)


def _redacted(error: Exception) -> str:
    """One line, without the token or the signatures in URLs: servers and libraries quote both."""
    from huggingface_hub import get_token

    text = getattr(error, "server_message", None) or str(error) or type(error).__name__
    if token := get_token():
        text = text.replace(token, "<token>")
    text = re.sub(r"Bearer .*", "<token>", text)  # a header may be quoted with escapes
    text = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", text)
    return " ".join(text.split()).rstrip(".")


def _advice(name: str, action: Action, status: int) -> str:
    from huggingface_hub import get_token

    if action == "push":
        return {
            401: f"the token is not valid; {LOG_IN}",
            403: f"the token may be read-only; use one with write access to {name}",
            404: f"check that {name.partition('/')[0]} is your user or one of your organisations",
            412: "someone changed the repository meanwhile; push again",
        }.get(status, "put that right, and push again")
    if status == 403 and get_token():
        return (
            "the token may not read it. A fine-grained token needs access to gated repositories, "
            "or to this one if it is private; allow that at https://huggingface.co/settings/tokens"
        )
    return f"check the name. If it is gated or private, {LOG_IN}"
