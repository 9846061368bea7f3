"""The models and adapters that a server has, and which of them a request means."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from rbln_cli.errors import RblnError, suggest
from rbln_cli.server.limits import ApiError
from rbln_cli.tasks.chat import Model
from rbln_cli.tasks.embed import Embedder
from rbln_cli.tasks.rerank import Reranker

Servable = Model | Embedder | Reranker
# What each kind of model gives, its route, and its task.
_ROUTES: dict[type[Servable], tuple[str, str, str]] = {
    Model: ("text", "/v1/chat/completions", "chat"),
    Embedder: ("embeddings", "/v1/embeddings", "embed"),
    Reranker: ("scores for documents", "/v1/rerank", "rerank"),
}


class Served(NamedTuple):
    """What a client gets for a name."""

    name: str
    model: Servable
    base: str  # the model's own name
    adapter: str | None


def served_names(models: Sequence[tuple[str, Servable]]) -> dict[str, Served]:
    """Each model under its name, and then its adapters under theirs."""
    found: dict[str, Served] = {}
    for base, model in models:
        for adapter in (None, *model.manifest.adapters):
            if (name := adapter or base) in found:
                kind = "an adapter" if adapter or found[name].adapter else "another model"
                both_adapters = adapter and found[name].adapter
                advice = (
                    "rename one in its recipe" if both_adapters else "choose another --model-name"
                )
                raise RblnError(f"{kind} is called '{name}' too; {advice}")
            found[name] = Served(name, model, base, adapter)
    return found


def find_suitable(models: Mapping[str, Served], name: str | None, kind: type[Servable]) -> Served:
    """With no name, the first model that suits the route."""
    suitable = (served for served in models.values() if isinstance(served.model, kind))
    served = next(chain(suitable, models.values())) if name is None else find_named(models, name)
    if not isinstance(served.model, kind):
        gives, route, _ = next(row for k, row in _ROUTES.items() if isinstance(served.model, k))
        advice = f"serve one whose task is {_ROUTES[kind][2]}"
        if other := next(suitable, None):
            advice = f"ask for the model '{other.name}'"
        raise ApiError(f"this model gives {gives}; call {route}, or {advice}", "model")
    return served


def find_named(models: Mapping[str, Served], name: str) -> Served:
    """By its served name, or by its checkpoint's hub id if only one model has that."""
    bases = [served for served in models.values() if not served.adapter]
    by_hub_id = [served for served in bases if served.model.manifest.source.model == name]
    if name not in models and len(by_hub_id) == 1:
        return by_hub_id[0]
    if name not in models:
        message = f"there is no model '{name[:100]}'; {suggest(name[:100], models)}"
        raise ApiError(message, "model", 404, "model_not_found")
    return models[name]
