"""The sampling settings, which are spelled alike in recipes, flags, batch lines and Python.

A new setting is a field of `Sampling`, and its line in `SamplingFields` for type checkers. The
recipe key, the flag, the chat's /set and the server's field are all made from it.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict, TypeVar

import msgspec
from msgspec import Meta, Struct

from rbln_cli.errors import RequestError
from rbln_cli.textfile import parse_json

MAX_LOGPROBS, MAX_BIASES, MAX_STEPS = 1 << 20, 1024, 1000
Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
GuidanceScale = Annotated[float, Meta(ge=0, le=1000)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenId = Annotated[str, Meta(pattern="^[0-9]{1,9}$")]  # as a key of JSON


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
    presence_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)] | None,
        Meta(description="Is taken from the logit of each token that the reply already has."),
    ] = None
    frequency_penalty: Annotated[
        Annotated[float, Meta(ge=-2, le=2)] | None,
        Meta(description="Is taken from a token's logit for each time that the reply has it."),
    ] = None
    logit_bias: Annotated[
        Annotated[dict[TokenId, Bias], Meta(max_length=MAX_BIASES)] | None,
        Meta(description="What to add to some tokens' logits, by their ids."),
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
        Meta(description="Draft tokens from the prompt: the same reply, sooner if it quotes."),
    ] = None
    logprobs: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None,
        Meta(description="Add to the JSON each token's log-probability, and this many likeliest."),
    ] = None
    think: Annotated[
        bool | None,
        Meta(description="Turn thinking on or off, and keep it apart from the reply's text."),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, Meta(description="Variables for the chat template.")
    ] = None
    keep_special_tokens: Annotated[
        bool | None, Meta(description="Show special tokens in the reply, as document models need.")
    ] = None


class SamplingFields(TypedDict, total=False):
    """`Sampling`, as keyword arguments."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    speculate: bool | None
    logprobs: int | None
    think: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    keep_special_tokens: bool | None


class Search(Sampling, frozen=True, kw_only=True):
    """Sampling, and the settings of beam search."""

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


class SearchFields(SamplingFields, total=False):
    """`Search`, as keyword arguments."""

    num_beams: int | None
    min_new_tokens: int | None
    no_repeat_ngram_size: int | None
    length_penalty: float | None
    early_stopping: bool | None


SettingsT = TypeVar("SettingsT", bound=Sampling)
SAMPLING_KEYS = Sampling.__struct_fields__
SEARCH_KEYS = Search.__struct_fields__[len(SAMPLING_KEYS) :]
CHAT_KEYS = (  # which a summary refuses
    *("presence_penalty", "frequency_penalty", "logit_bias"),
    *("think", "chat_template_kwargs", "keep_special_tokens"),
)
DENOISING_KEYS = ("steps", "guidance_scale", "negative_prompt")  # of the task text-to-image
SETTING_TYPES = {field.name: field.type for field in msgspec.structs.fields(Search)}
_MAPPINGS = ("logit_bias", "chat_template_kwargs")


def parse_setting(key: str, value: Any) -> Any:
    """Checks a value that a user wrote. Numbers may be quoted, `stop` may be one string, and a
    mapping may be JSON text."""
    if key == "stop" and isinstance(value, str):
        value = [value]
    elif key in _MAPPINGS and isinstance(value, str):
        value = parse_json(value, key, RequestError)
    elif key in _MAPPINGS and isinstance(value, Mapping):
        value = {str(name): item for name, item in value.items()}
    return parse_value(SETTING_TYPES[key], key, value)


def parse_value(kind: Any, key: str, value: Any) -> Any:
    try:
        if hasattr(value, "item"):  # a numpy or torch scalar
            value = value.item()
        return msgspec.convert(value, kind, strict=False)
    except ValueError as error:
        raise RequestError(f"{key} cannot be {value!r:.200}: {explain(error)}") from None


def resolve_sampling(checkpoint: SettingsT, do_sample: bool, *layers: Sampling) -> SettingsT:
    """Later layers win. A checkpoint without `do_sample` is greedy, unless a layer samples."""
    overrides = {
        key: value
        for layer in layers
        for key, value in msgspec.structs.asdict(layer).items()
        if value is not None and key in checkpoint.__struct_fields__
    }
    if not do_sample and not overrides.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        overrides["temperature"] = 0.0
    return msgspec.structs.replace(checkpoint, **overrides)


def template_variables(*layers: Sampling) -> dict[str, Any]:
    """Each layer adds to those before it. `think` is short for one variable."""
    variables: dict[str, Any] = {}
    for layer in layers:
        variables |= layer.chat_template_kwargs or {}
        if layer.think is not None:
            variables["enable_thinking"] = layer.think
    return variables


def explain(fault: Exception) -> str:
    """msgspec's message, in words that suit someone who wrote YAML, JSON or a flag."""
    message = str(fault).split(" - at ")[0].split(", got")[0].replace(" | null", "")
    for name, words in (
        ("int", "a whole number"),
        ("float", "a number"),
        ("str", "text"),
        ("bool", "true or false"),
        ("array", "a list"),
        ("object", "a mapping"),
    ):
        message = message.replace(f"`{name}`", words)
    return message[0].lower() + message[1:]
