"""Reads the files that sentence-transformers saves beside a model. Every key is classed here."""

import json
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
        requirements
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
    "Normalize": words("module_input_name module_output_name"),
}
UNSUPPORTED = ("tokenizer_name_or_path",)
# Of what a Transformer step passes on to transformers, these change no vector.
_HARMLESS_OPTIONS = words("""
    dtype torch_dtype attn_implementation device_map low_cpu_mem_usage trust_remote_code use_cache
    use_safetensors use_fast padding padding_side pad_to_multiple_of return_tensors
""")
_OPTIONS = ("model_kwargs", "model_args", "config_kwargs", "config_args")
_POOLINGS = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean"}
_POOLINGS |= {"max": "max", "max_tokens": "max", "mean_sqrt_len_tokens": "mean_sqrt_len"}
_POOLINGS |= {"lasttoken": "last"}
_POOLINGS |= dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean")


@dataclass
class Settings:
    embedding: dict[str, Any] = field(default_factory=dict)  # fields of the manifest's `Embedding`
    max_seq_len: int | None = None
    unknown_keys: dict[str, list[str]] = field(default_factory=dict)  # by file


def read(source: Source, pools_rows: bool, has_own_pooling: bool) -> Settings:
    """`pools_rows` is false for a model that gives one vector itself, as CLIP does.
    `has_own_pooling` says that the recipe has chosen one."""
    if not source.has(MODULES):
        return Settings()
    steps, general, found = _steps(source), source.json(GENERAL), Settings()
    if (kind := general.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise unsupported(source.name, GENERAL, f"the model_type {kind}")
    own_file = next(filter(source.json, SENTENCE_CONFIGS), SENTENCE_CONFIGS[0])
    files = {step: f"{path}/config.json" for step, path in steps.items()}
    for step, file in (files | {"model": GENERAL, "Transformer": own_file}).items():
        found.unknown_keys[file] = sorted(source.json(file).keys() - KNOWN[step])
    try:
        prompts = general.get("prompts") or {}
        prefix = prompts.get(general.get("default_prompt_name")) or ""
        found.embedding = {"prefix": prefix, "dimensions": general.get("truncate_dim")}
        found.embedding["normalize"] = "Normalize" in steps and _normalizes(source, files)
        _read_transformer(source, own_file, pools_rows, found)
        if not pools_rows and "Pooling" in steps:
            raise unsupported(source.name, MODULES, "a Pooling step")
        if pools_rows:
            stored = source.json(files["Pooling"]) if "Pooling" in steps else {}
            if prefix and not found.embedding.get("messages"):
                found.embedding["include_prompt"] = stored.get("include_prompt", True)
            if not has_own_pooling:
                found.embedding["pooling"] = _pooling(source, files.get("Pooling"))
    except (AttributeError, TypeError) as error:
        raise RecipeError(
            f"a sentence-transformers file of {source.name} is damaged: {error}; save it again"
        ) from None
    return found


def _steps(source: Source) -> dict[str, str]:
    """The folder of each, by its class."""
    try:
        listed = [(s["type"], s.get("path", "")) for s in json.loads(source.text(MODULES))]
        own = ("sentence_transformers.",)
        names = [kind.rpartition(".")[2] if kind.startswith(own) else kind for kind, _ in listed]
        steps = {name: path.strip("/") for name, (_, path) in zip(names, listed, strict=True)}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise RecipeError(f"{source.path}/{MODULES} is damaged; download it again") from None
    order = ["Transformer", "Pooling", "Normalize"]
    if others := set(names) - set(order):
        raise RecipeError(
            f"{source.name} has sentence-transformers' {listing(others)} among its steps, which "
            "is not supported; Pooling and Normalize are"
        )
    if names != [name for name in order if name in steps or name == "Transformer"]:
        raise unsupported(source.name, MODULES, f"the steps {', '.join(names)} in that order")
    if steps["Transformer"] not in ("", "."):
        raise RecipeError(
            f"{source.name} keeps its model in {steps['Transformer']}; load it with "
            "sentence-transformers and save it again, which moves the model to the top"
        )
    return steps | {"Pooling": steps["Pooling"] or "1_Pooling"} if "Pooling" in steps else steps


def _normalizes(source: Source, files: dict[str, str]) -> bool:
    stored = source.json(files["Normalize"])
    names = {stored.get(key) or "sentence_embedding" for key in KNOWN["Normalize"]}
    if names != {"sentence_embedding"}:
        raise unsupported(source.name, files["Normalize"], "another input or output")
    return True


def _read_transformer(source: Source, file: str, pools_rows: bool, found: Settings) -> None:
    stored = source.json(file)
    processing = stored.get("processing_kwargs") or {}
    tokenizer = dict(stored.get("tokenizer_args") or stored.get("processor_kwargs") or {})
    text = dict(processing.get("text") or {}) | dict(processing.get("common") or {})
    template = dict(processing.get("chat_template") or {})
    lengths = (
        text.pop("max_length", None),
        tokenizer.pop("model_max_length", None),
        stored.get("max_seq_length"),
        source.json("tokenizer_config.json").get("model_max_length"),
    )
    found.max_seq_len = next((int(n) for n in lengths if isinstance(n, int | float)), None)
    if text.get("truncation") in (True, "longest_first"):
        del text["truncation"]
    add_generation_prompt = bool(template.pop("add_generation_prompt", False))
    options = [tokenizer, text, template, processing.get("image") or {}]
    options += [stored.get(key) or {} for key in _OPTIONS]
    refused = [key for layer in options for key in layer if key not in _HARMLESS_OPTIONS]
    refused += [key for key in UNSUPPORTED if stored.get(key)]

    modalities = stored.get("modality_config") or {}
    ways = [modalities[key] for key in ("text", "message") if key in modalities and pools_rows]
    if any(
        (w["method"], w["method_output_name"]) != ("forward", "last_hidden_state") for w in ways
    ):
        refused.append("a modality_config that does not give last_hidden_state")
    if stored.get("transformer_task", "feature-extraction") != "feature-extraction":
        refused.append(f"the transformer_task {stored['transformer_task']}")
    if "message" in modalities and stored.get("do_lower_case"):
        refused.append("do_lower_case beside a chat template")
    if refused:
        raise unsupported(source.name, file, refused[0])

    found.embedding["lower_case"] = bool(stored.get("do_lower_case"))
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
        found.embedding |= {"messages": shape, "add_generation_prompt": add_generation_prompt}


def _pooling(source: Source, file: str | None) -> str:
    if not (file and source.has(file)):
        raise RecipeError(
            f"{source.name} does not say how it pools: it lacks {file or 'a Pooling step'}; "
            "download or save it again, or if you know how it was trained, set the recipe's pooling"
        )
    stored, old = source.json(file), "pooling_mode_"
    flagged = [key.removeprefix(old) for key, on in stored.items() if key.startswith(old) and on]
    named = stored.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise unsupported(source.name, file, f"the pooling {' with '.join(modes)}")
    return _POOLINGS[modes[0]]
