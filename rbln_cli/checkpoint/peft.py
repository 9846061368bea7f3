"""Finds and reads a PEFT LoRA adapter, without PEFT or torch.

The tensors show which layers an adapter changes, so `target_modules` and `layers_to_transform` are
not read. Every tensor is used or named in an error, and every key of LoraConfig is classified here.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rbln_cli import lfs
from rbln_cli.artifact import chat_format
from rbln_cli.artifact.lora import CONFIG, WEIGHTS, Lora, Shapes, Update
from rbln_cli.artifact.manifest import our_name
from rbln_cli.artifact.tensors import Array, is_float
from rbln_cli.checkpoint.files import TextFiles, read_tensors
from rbln_cli.errors import RblnError, listing
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import read_json

_LORA_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Beside a LoRA on the head, PEFT saves whole copies of the head and the embedding table.
_BASE_COPY = re.compile(
    r"(?:base_model\.model\.)?((?:.*\.)?(?:lm_head|embed_tokens|word_embeddings))"
    r"(?:\.base_layer)?\.weight"
)
HEAD, TABLE = "decoder.lm_head", "decoder.embed_tokens"
_POOLER = "text.pooler.dense"  # BERT's; "all-linear" targets it, and few tasks read it
MERGE = "merge it into the model with PEFT's merge_and_unload, and compile the result"
# A trainer saves these beside an adapter. They say how its prompts were made.
PROMPT_FILES = (
    *chat_format.FILES,
    "tokenizer.json",
    "added_tokens.json",
    "preprocessor_config.json",
)

HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# Each of these changes what an adapter computes, some without adding a tensor.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("layer_replication", "target_parameters", "kasa_config"),
)
# Labels, settings of training, and those whose whole effect shows in which tensors there are.
HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "qalora_group_size"),
    *("megatron_config", "megatron_core", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config", "velora_config", "monteclora_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
KNOWN = {*HONOURED, *UNSUPPORTED, *HARMLESS, "init_lora_weights"}
# The values of init_lora_weights that leave the base weights alone.
SUPPORTED_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class PeftFolder:
    config: dict[str, Any]
    tensors: dict[str, Array]  # mapped from the file, under PEFT's names
    base_copies: dict[str, Array]  # tensors that should only repeat the model's, under our names
    prompt_files: TextFiles


def fetch_adapter(location: hub.Location, progress: Progress = SILENT) -> Path:
    def choose(names: list[str]) -> list[str]:
        adapter = [name for name in (CONFIG, *WEIGHTS) if name in names][:2]  # one kind of weights
        return adapter + [name for name in PROMPT_FILES if name in names] if adapter else []

    folder = hub.fetch(location, choose, progress)
    if not folder.names and folder.commit:
        raise RblnError(f"{location.name} is not a PEFT adapter: it has no {CONFIG}")
    return folder.path


def adapter_files(folder: Path) -> list[Path]:
    weights = [folder / name for name in WEIGHTS if (folder / name).is_file()]
    if not weights or not (folder / CONFIG).is_file():
        raise RblnError(
            f"{folder} is not a PEFT adapter: it needs {CONFIG} and {WEIGHTS[0]}, as "
            "save_pretrained writes them"
        )
    prompt_files = [folder / name for name in PROMPT_FILES if (folder / name).is_file()]
    return [folder / CONFIG, weights[0], *prompt_files]


def lora_files(path: Path) -> list[Path]:
    """Of an adapter that is named by its one file. PEFT's own has its config beside it."""
    config = path.with_name(CONFIG)
    return [path, config] if path.name in WEIGHTS and config.is_file() else [path]


def open_adapter(folder: Path, prefixes: dict[str, str]) -> PeftFolder:
    config_path, weights_path, *_ = paths = adapter_files(folder)
    lfs.refuse_pointers(paths, RblnError)
    config = read_json(config_path, 1 << 24)
    stored = read_tensors(weights_path, RblnError)
    tensors, base_copies = {}, {}
    for key, tensor in stored.items():
        match = None if config.get("modules_to_save") else _BASE_COPY.fullmatch(key)
        if match and (name := our_name(f"{match[1]}.weight", prefixes)):
            base_copies[name] = tensor
        else:
            tensors[key] = tensor
    names = [name for name in (*PROMPT_FILES, "modules.json") if (folder / name).is_file()]
    return PeftFolder(config, tensors, base_copies, TextFiles(folder, names))


def read_lora(
    name: str,
    config: dict[str, Any],
    tensors: dict[str, Array],
    shapes: Shapes,
    prefixes: dict[str, str],
    scaling_factor: float = 1.0,
) -> Lora:
    """Checks an adapter against the `shapes` of a model's linears, and gives it our names."""

    def refuse(cause: str) -> RblnError:
        return RblnError(f"adapter '{name}' {cause}")

    if cause := unsupported_config(config) or _unsupported_tensors(config, tensors):
        raise refuse(f"{cause}; {MERGE}")
    if not tensors:
        raise refuse("has no tensors; save it again")
    pairs: dict[str, dict[str, Array]] = {}  # by PEFT's name for the module, then "A" or "B"
    for key, tensor in tensors.items():
        if match := _LORA_MATRIX.fullmatch(key):
            pairs.setdefault(match[1], {})[match[2]] = tensor
    shapes = {_POOLER: None, **shapes}
    layers = {module: _layer_name(module, shapes, prefixes) for module in pairs}
    left_out = tuple(name for name in shapes if name.endswith("."))
    shapes |= {layer: None for layer in layers.values() if f"{layer}.".startswith(left_out)}
    if unknown := [module for module, layer in layers.items() if layer not in shapes]:
        raise refuse(
            f"changes layers that this model lacks or cannot adapt: {listing(unknown)}; check "
            f"that it was trained on this model, or {MERGE}"
        )

    updates = {}
    for module, pair in pairs.items():
        layer = layers[module]
        if len(pair) != 2 or layer in updates:
            raise refuse(f"needs exactly one lora_A and one lora_B for {module}; save it again")
        try:
            rank = int(_for_module(config, "rank_pattern", module, config.get("r", 8)))
            scale = lora_scale(config, module, rank)
        except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise refuse(f"has a bad rank, alpha or pattern in {CONFIG}: {error}") from None
        if (shape := shapes[layer]) is None:
            continue
        outputs, inputs = shape
        down, up = pair["A"], pair["B"]
        fits = down.shape == (rank, inputs) and up.shape == (outputs, rank)
        if not (fits and is_float(down) and is_float(up)):
            raise refuse(
                f"does not fit this model: {module} has shapes {down.shape} and {up.shape}, and "
                f"rank {rank} here needs {(rank, inputs)} and {(outputs, rank)}; use the model it "
                "was trained on"
            )
        updates[layer] = Update(down, up, scale * scaling_factor)
        if not updates[layer].is_finite:
            raise refuse(f"holds NaN or infinity for {module}; train or download it again")
    if not updates:
        raise refuse("changes only layers that this model does not read, so it would do nothing")
    notes = []
    if keys := [key for key, value in config.items() if key not in KNOWN and value]:
        notes.append(
            f"Adapter '{name}' has {listing(keys)} in its {CONFIG}, which rbln does not know and "
            "ignores; `rbln verify --adapter` shows whether the answers still match"
        )
    return Lora(updates, name, notes=notes)


def lora_scale(config: dict[str, Any], module: str, rank: int) -> float:
    alpha = float(_for_module(config, "alpha_pattern", module, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def unsupported_config(config: dict[str, Any]) -> str | None:
    """Says why an adapter is more than a plain LoRA, if its config shows that."""
    if config.get("peft_type", "LORA") != "LORA":
        return f"is {config['peft_type']}, and only LORA is supported"
    if options := [option for option in UNSUPPORTED if config.get(option)]:
        names = {
            "use_dora": "DoRA (use_dora)",
            "target_parameters": "target_parameters (as on experts)",
        }
        options = [names.get(option, option) for option in options]
        return f"uses {listing(options)}, which is not supported"
    init = config.get("init_lora_weights")
    if str(init).lower() not in SUPPORTED_INITS:
        return (
            f"has init_lora_weights '{init}', which is not known to leave the base weights as "
            "they are"
        )
    return None


def _unsupported_tensors(config: dict[str, Any], tensors: dict[str, Array]) -> str | None:
    if others := [key for key in tensors if not _LORA_MATRIX.fullmatch(key)]:
        kind = "modules_to_save" if config.get("modules_to_save") else "not LoRA matrices"
        return f"has tensors that cannot be applied ({kind}): {listing(others)}"
    return None


def _layer_name(module: str, shapes: Shapes, prefixes: dict[str, str]) -> str:
    layer = (our_name(f"{module}.", prefixes) or "").removesuffix(".")
    is_tied_head = layer == HEAD and HEAD not in shapes  # the graph's linear reads the table
    return TABLE if is_tied_head else layer


def _for_module(config: dict[str, Any], table: str, module: str, default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of a module's name, from a dot on."""
    for pattern, value in (config.get(table) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default
