"""The settings that shape a reply, spelled alike in recipes, flags, batch lines and the API."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from rbln_cli.errors import RequestError, suggest

MAX_LOGPROBS = 1 << 20


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """None leaves a setting to the layer below: flag, then recipe, then checkpoint."""

    max_new_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Most tokens in a reply. Default: until the context is full."),
    ] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)] | None,
        Meta(description="Divides the logits; 0 is greedy."),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Sample among this many tokens; 0 is all of them."),
    ] = None
    top_p: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="Sample among the likeliest tokens that hold this much probability."),
    ] = None
    min_p: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(description="Drop tokens less likely than this share of the likeliest."),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e6)] | None,
        Meta(description="Above 1, discourages tokens already in the prompt or the reply."),
    ] = None
    seed: Annotated[int | None, Meta(description="Makes sampling repeatable.")] = None
    stop: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...] | None,
        Meta(description="Text that ends a reply, and is left out of it."),
    ] = None
    ignore_eos: Annotated[
        bool | None, Meta(description="Carry on past the end-of-reply token.")
    ] = None
    speculate: Annotated[
        bool | None,
        Meta(description="Check guesses from the prompt's own text: faster when a reply quotes."),
    ] = None
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None,
        Meta(description="Report each token's log-probability, and this many likeliest tokens."),
    ] = None


class Search(Sampling, frozen=True, kw_only=True):
    """A summary has these settings too."""

    num_beams: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Meta(description="summarize: how many candidates the search keeps."),
    ] = None
    min_new_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="summarize: fewest tokens.")
    ] = None
    no_repeat_ngram_size: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="summarize: no run of this many tokens comes twice; 0 allows any."),
    ] = None
    length_penalty: Annotated[
        Annotated[float, Meta(ge=-10, le=10)] | None,
        Meta(description="summarize: a beam's score is divided by its length to this power."),
    ] = None
    early_stopping: Annotated[
        bool | None, Meta(description="summarize: stop once `num_beams` candidates have ended.")
    ] = None


Kind = TypeVar("Kind", bound=Sampling)
SAMPLING_KEYS = Sampling.__struct_fields__
SEARCH_KEYS = Search.__struct_fields__[len(SAMPLING_KEYS) :]


def read_sampling(given: Mapping[str, Any]) -> Sampling:
    return read_settings(given, Sampling)


def read_settings(given: Mapping[str, Any], kind: type[Kind]) -> Kind:
    """Checks settings that a user wrote. Numbers may be quoted, and `stop` may be one string."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    checked = {}
    for key, value in given.items():
        if key not in types:
            raise RequestError(f"unknown setting '{key}'; {suggest(key, types)}")
        if key == "stop" and isinstance(value, str):
            value = [value]
        elif hasattr(value, "item"):  # a numpy or torch scalar
            value = value.item()
        try:
            checked[key] = msgspec.convert(value, types[key], strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"{key} cannot be {value!r}: {explain(error)}") from None
    return kind(**checked)


def explain(fault: msgspec.ValidationError) -> str:
    """msgspec's message, in words that suit someone who wrote YAML, JSON or a flag."""
    message = str(fault).split(" - at ")[0].split(", got")[0].replace(" | null", "")
    for name, words in (
        ("int", "a whole number"),
        ("float", "a number"),
        ("str", "text"),
        ("bool", "true or false"),
        ("array", "a list"),
    ):
        message = message.replace(f"`{name}`", words)
    return message[0].lower() + message[1:]
