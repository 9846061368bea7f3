"""Reads the files that sentence-transformers saves beside a model. It classifies every key."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rbln_cli.artifact import chat_format
from rbln_cli.checkpoint.model_config import unsupported, words
from rbln_cli.checkpoint.source import SENTENCE_CONFIGS, Source
from rbln_cli.errors import RecipeError, listing

MODULES, GENERAL = "modules.json", "config_sentence_transformers.json"
# The keys that are honoured or harmless, by what they configure. `UNSUPPORTED` has the rest.
KNOWN = {
    "model": words("""
        model_type prompts default_prompt_name truncate_dim similarity_fn_name __version__
        requirements activation_fn keep_in_fp32_modules
    """),
    "Transformer": words("""
        max_seq_length do_lower_case transformer_task modality_config module_output_name
        processing_kwargs model_kwargs model_args processor_kwargs tokenizer_args config_kwargs
        config_args unpad_inputs backend query_length document_length query_expansion
    """),
    "Pooling": words("""
        pooling_mode include_prompt embedding_dimension word_embedding_dimension
        pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens
        pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens pooling_mode_lasttoken
    """),
    "Dense": words("""
        in_features out_features bias activation_function use_residual init_weight init_bias
        module_input_name module_output_name
    """),
    "Normalize": words("module_input_name module_output_name"),
}
UNSUPPORTED = ("tokenizer_name_or_path",)
# A Transformer step passes options on to transformers. These ones change no vector.
_HARMLESS_OPTIONS = words("""
    dtype torch_dtype attn_implementation device_map low_cpu_mem_usage trust_remote_code use_cache
    use_safetensors use_fast padding padding_side pad_to_multiple_of return_tensors
""")
_OPTIONS = ("model_kwargs", "model_args", "config_kwargs", "config_args")
_POOLINGS = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean"),
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "lasttoken": "last",
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")  # classes of torch.nn
Step = tuple[str, str]  # its class, and the file with its settings


@dataclass(frozen=True)
class SentenceSettings:
    embedding: dict[str, Any] = field(default_factory=dict)  # fields of the manifest's `Embedding`
    max_seq_len: int | None = None
    unknown_keys: dict[str, list[str]] = field(default_factory=dict)  # by file
    classes: dict[str, Any] = field(default_factory=dict)  # fields of the manifest's `Classes`


def read(source: Source, needs_pooling: bool, recipe_has_pooling: bool) -> SentenceSettings:
    """`needs_pooling` is false for a model that gives one vector itself, as CLIP does."""
    if not source.has(MODULES):
        return SentenceSettings()
    steps = _steps(source, "SentenceTransformer")
    files = dict(steps)
    general = source.json(GENERAL)
    try:
        for kind, file in steps:
            if kind in ("Dense", "Normalize"):
                _check_input_and_output(source, file)
        embedding, max_seq_len = _read_transformer(source, files["Transformer"], needs_pooling)
        prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
        embedding.update(
            prefix=prompts.get(general.get("default_prompt_name"), ""),
            prompts=prompts,
            dimensions=general.get("truncate_dim"),
            normalize="Normalize" in files,
            dense=[_dense(source, file) for kind, file in steps if kind == "Dense"],
        )
        if not needs_pooling and "Pooling" in files:
            raise unsupported(source.name, MODULES, "a Pooling step")
        if "Pooling" in files and any(prompts.values()) and not embedding.get("messages"):
            embedding["include_prompt"] = source.json(files["Pooling"]).get("include_prompt", True)
        if needs_pooling and not recipe_has_pooling:
            embedding["pooling"] = _pooling(source, files.get("Pooling"))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(source, error) from None
    return SentenceSettings(embedding, max_seq_len, _unknown_keys(source, steps))


def read_cross_encoder(source: Source) -> SentenceSettings:
    """A reranker's settings, which older releases kept in config.json."""
    config, general = source.json("config.json"), source.json(GENERAL)
    is_saved_as_one = source.has(MODULES) and general.get("model_type") == "CrossEncoder"
    try:
        activation = (config.get("sentence_transformers") or {}).get("activation_fn")
        activation = activation or config.get("sbert_ce_default_activation_function") or "Sigmoid"
        if not is_saved_as_one:
            classes = {"activation": _activation(source, "config.json", activation)}
            return SentenceSettings(max_seq_len=tokenizer_limit(source), classes=classes)
        (kind, file), *others = steps = _steps(source, "CrossEncoder")
        if others:
            raise unsupported(source.name, MODULES, f"a {others[0][0]} step after a {kind}")
        text, max_seq_len = _read_transformer(source, file, False, "sequence-classification")
        if text["lower_case"] or text.get("messages"):
            raise unsupported(source.name, file, "do_lower_case, or a chat template")
        classes = {
            "activation": _activation(source, GENERAL, general.get("activation_fn") or activation),
            "prefix": (general.get("prompts") or {}).get(general.get("default_prompt_name")) or "",
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(source, error) from None
    return SentenceSettings({}, max_seq_len, _unknown_keys(source, steps), classes)


def tokenizer_limit(source: Source) -> int | None:
    limit = source.json("tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, int | float) else None


def _unknown_keys(source: Source, steps: list[Step]) -> dict[str, list[str]]:
    files = [*steps, ("model", GENERAL)]
    return {file: sorted(source.json(file).keys() - KNOWN[kind]) for kind, file in files}


def _activation(source: Source, file: str, path: str) -> str:
    module, _, name = path.rpartition(".")
    if name not in _ACTIVATIONS or not f"{module or 'torch'}.".startswith("torch."):
        raise unsupported(source.name, file, f"the activation {path}")
    return name.lower()


def _dense(source: Source, file: str) -> dict[str, Any]:
    if not source.has(file):
        raise RecipeError(f"{source.name} lacks {file}; download or save it again")
    stored = source.json(file)
    return {
        "folder": file.removesuffix("/config.json"),
        "in_features": stored.get("in_features"),
        "out_features": stored.get("out_features"),
        "bias": stored.get("bias", True),
        "activation": _activation(source, file, stored.get("activation_function", "Tanh")),
        "residual": stored.get("use_residual", False),
    }


def damaged(source: Source, cause: Exception) -> RecipeError:
    return RecipeError(
        f"a sentence-transformers file of {source.name} is damaged: {cause}; save it again"
    )


def _steps(source: Source, model_type: str) -> list[Step]:
    """Those of modules.json, in order."""
    if (found := source.json(GENERAL).get("model_type", "SentenceTransformer")) != model_type:
        raise unsupported(source.name, GENERAL, f"the model_type {found}")
    names, folders = [], []
    try:
        for step in json.loads(source.text(MODULES)):
            kind = step["type"]
            names.append(
                kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            )
            folders.append(step.get("path", "").strip("/"))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise RecipeError(f"{source.path}/{MODULES} is damaged; download it again") from None
    if others := set(names) - {"Transformer", "Pooling", "Dense", "Normalize"}:
        raise RecipeError(
            f"{source.name} has sentence-transformers' {listing(others)} among its steps, which "
            "is not supported; Pooling, Dense and Normalize are"
        )
    if not re.fullmatch("Transformer(Pooling(Dense)*)?(Normalize)?", "".join(names)):
        raise unsupported(source.name, MODULES, f"the steps {', '.join(names)} in that order")
    if folders[0] not in ("", "."):
        raise RecipeError(
            f"{source.name} keeps its model in {folders[0]}; load it with "
            "sentence-transformers and save it again, which moves the model to the top"
        )
    steps = [("Transformer", next(filter(source.json, SENTENCE_CONFIGS), SENTENCE_CONFIGS[0]))]
    for name, folder in zip(names[1:], folders[1:], strict=True):
        default = "1_Pooling" if name == "Pooling" else ""
        steps.append((name, f"{folder or default}/config.json"))
    return steps


def _check_input_and_output(source: Source, file: str) -> None:
    stored = source.json(file)
    if any(stored.get(key) and stored[key] != "sentence_embedding" for key in KNOWN["Normalize"]):
        raise unsupported(source.name, file, "another input or output")


def _read_transformer(
    source: Source, file: str, needs_pooling: bool, task: str = "feature-extraction"
) -> tuple[dict[str, Any], int | None]:
    """Returns the Transformer step's fields of `Embedding`, and its limit on a text's length."""
    stored = source.json(file)
    processing = stored.get("processing_kwargs") or {}
    tokenizer = dict(stored.get("tokenizer_args") or stored.get("processor_kwargs") or {})
    text = dict(processing.get("text") or {}) | dict(processing.get("common") or {})
    template = dict(processing.get("chat_template") or {})
    lengths = (
        text.pop("max_length", None),
        tokenizer.pop("model_max_length", None),
        stored.get("max_seq_length"),
        tokenizer_limit(source),
    )
    max_seq_len = next((int(n) for n in lengths if isinstance(n, int | float)), None)
    if text.get("truncation") in (True, "longest_first"):
        del text["truncation"]
    add_generation_prompt = bool(template.pop("add_generation_prompt", False))
    options = [tokenizer, text, template, processing.get("image") or {}]
    options += [stored.get(key) or {} for key in _OPTIONS]
    refused = [key for layer in options for key in layer if key not in _HARMLESS_OPTIONS]
    refused += [key for key in UNSUPPORTED if stored.get(key)]

    modalities = stored.get("modality_config") or {}
    inputs = [modalities[key] for key in ("text", "message") if key in modalities]
    outputs = ((entry["method"], entry["method_output_name"]) for entry in inputs)
    if needs_pooling and any(output != ("forward", "last_hidden_state") for output in outputs):
        refused.append("a modality_config that does not give last_hidden_state")
    if stored.get("transformer_task", task) != task:
        refused.append(f"the transformer_task {stored['transformer_task']}")
    if "message" in modalities and stored.get("do_lower_case"):
        refused.append("do_lower_case beside a chat template")
    if refused:
        raise unsupported(source.name, file, refused[0])

    embedding: dict[str, Any] = {"lower_case": bool(stored.get("do_lower_case"))}
    if "message" in modalities:
        if not chat_format.read(source, has_processor=False).template:
            raise RecipeError(
                f"{source.name} embeds texts through its chat template, and has none; download "
                "or save it again, with its chat_template.jinja"
            )
        if (shape := modalities["message"].get("format")) not in ("flat", "structured"):
            raise RecipeError(
                f"{source.path / file} does not give the format of its messages; load the model "
                "with sentence-transformers and save it again"
            )
        embedding.update(messages=shape, add_generation_prompt=add_generation_prompt)
    return embedding, max_seq_len


def _pooling(source: Source, file: str | None) -> str:
    if not (file and source.has(file)):
        raise RecipeError(
            f"{source.name} does not say how it pools: it lacks {file or 'a Pooling step'}; "
            "download or save it again, or if you know how it was trained, set the recipe's pooling"
        )
    stored = source.json(file)
    old = "pooling_mode_"  # older releases save a flag for each mode
    flagged = [key.removeprefix(old) for key, on in stored.items() if key.startswith(old) and on]
    named = stored.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise unsupported(source.name, file, f"the pooling {' with '.join(modes)}")
    return _POOLINGS[modes[0]]
