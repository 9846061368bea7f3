"""Reads a checkpoint's generation_config.json. Each of transformers' keys is in a table here.

An artifact keeps the file as it was, so this runs at each load as well as at the compile.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rbln_cli.artifact import format1
from rbln_cli.artifact.reader import Artifact
from rbln_cli.progress import Progress
from rbln_cli.sampling import SETTING_TYPES, Sampling

FILE = "generation_config.json"
_Count = Annotated[int, Meta(ge=0)]
_Ids = Annotated[list[_Count], Meta(min_length=1)]
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")

# The keys that rbln acts on, with the type of each.
HONOURED: dict[str, Any] = {
    **{key: SETTING_TYPES[key] for key in (*_SAMPLING, "num_beams", "length_penalty")},
    **dict.fromkeys(("max_length", "min_length", "min_new_tokens", "no_repeat_ngram_size"), _Count),
    **dict.fromkeys(("bos_token_id", "decoder_start_token_id", "forced_bos_token_id"), _Count),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id"), list[int]),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), list[int]),
    **dict.fromkeys(("do_sample", "force_bos_token_to_be_generated"), bool),
    "early_stopping": bool | str,
    "bad_words_ids": list[_Ids],
    "sequence_bias": list[tuple[_Ids, float]],
    "stop_strings": SETTING_TYPES["stop"],
}
# These change which token is chosen, unless they have the value given here.
UNSUPPORTED: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}
UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
UNSUPPORTED_IN_BEAMS = {"num_beam_groups": 1, "diversity_penalty": 0, "renormalize_logits": False}
# These leave the tokens alone, but a reply is still not what transformers would return.
NOTED = {"num_return_sequences": 1, "max_time": None}
# These choose how transformers computes, or what else it returns.
HARMLESS = {
    *("pad_token_id", "transformers_version", "_from_model_config", "_commit_hash"),
    *("_original_object_hash", "use_cache", "cache_implementation", "cache_config"),
    *("max_cache_len", "compile_config", "disable_compile", "continuous_batching_config"),
    *("low_memory", "prefill_chunk_size", "remove_invalid_values", "return_legacy_cache"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "use_mtp", "is_assistant", "speculation_type"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("forced_decoder_ids", "chat_format", "trust_remote_code"),
}
_AFFECT_OUTPUT = {*HONOURED, *UNSUPPORTED, *UNSUPPORTED_IN_SAMPLING, *UNSUPPORTED_IN_BEAMS, *NOTED}
KNOWN = _AFFECT_OUTPUT | HARMLESS


def from_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers takes from config.json when there is no generation_config.json."""
    items = [*(config.get("text_config") or {}).items(), *config.items()]
    return {key: value for key, value in items if key in _AFFECT_OUTPUT and value is not None}


def load(artifact: Artifact, progress: Progress, has_beams: bool) -> dict[str, Any]:
    """The artifact's settings. Notes any caveat that its compile did not record."""
    stored, manifest = artifact.json(FILE), artifact.manifest
    if format1.has_generation_in_model_config(manifest):
        stored = from_model_config(artifact.json("config.json")) | stored
    for caveat in caveats(stored, has_beams):
        if caveat not in manifest.caveats:
            progress.note(caveat)
    return stored


def honoured(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that we act on, checked. `caveats` names any value that is left out as invalid."""
    checked = {key: _checked(key, stored.get(key)) for key in HONOURED}
    return {key: value for key, value in checked.items() if value is not None}


def _checked(key: str, value: Any) -> Any:
    if key in ("eos_token_id", "forced_eos_token_id", "stop_strings") and value is not None:
        value = value if isinstance(value, list) else [value]
        value = [item for item in value if item is not None]
    if isinstance(value, int | float):
        if key == "top_k":
            value = max(value, 0)  # vLLM spells "all tokens" as -1
        elif key == "top_p" and value >= 0:
            value = min(max(value, 1e-12), 1)  # at 0, transformers keeps the likeliest token
    try:
        return msgspec.convert(value, HONOURED[key], strict=False)
    except msgspec.ValidationError:
        return None


def sampling(config: Mapping[str, Any]) -> Sampling:
    """`config` is from `honoured`. What it leaves out has transformers' default."""
    defaults: dict[str, Any] = {"temperature": 1.0, "top_k": 50}
    return Sampling(**defaults | {key: config[key] for key in _SAMPLING if key in config})


def in_use(stored: Mapping[str, Any], neutral: Mapping[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if stored.get(key) not in (None, [], value)]


def unsupported(has_beams: bool) -> dict[str, Any]:
    """`has_beams` says that the model generates by beam search, as an encoder-decoder does."""
    return UNSUPPORTED | UNSUPPORTED_IN_BEAMS | {"stop_strings": None} if has_beams else UNSUPPORTED


def caveats(stored: Mapping[str, Any], has_beams: bool) -> Iterator[str]:
    """Says where replies may differ from transformers'."""
    config = honoured(stored)
    for key in HONOURED:
        if key not in config and stored.get(key) is not None:
            yield f"The checkpoint's {key} of {stored[key]!r:.60} is not valid, and is ignored"
    if not has_beams and config.get("num_beams", 1) > 1:
        yield (
            f"The checkpoint asks for num_beams {config['num_beams']}, and a chat has no beam "
            "search: its replies are those of num_beams 1"
        )
    for key in in_use(stored, unsupported(has_beams) | NOTED):
        yield f"The checkpoint's {key} is not supported, and is ignored"
    for key in in_use(stored, UNSUPPORTED_IN_SAMPLING):
        yield f"The checkpoint's {key} is not supported, and is ignored when a reply is sampled"
