"""Reads a PEFT LoRA adapter, without PEFT or torch.

Which layers an adapter changes is read off its tensors, so `target_modules` and
`layers_to_transform` need no reading. Every tensor is used, or named in an error, and
every key of PEFT's LoraConfig is classed here.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rbln_cli import lfs
from rbln_cli.artifact import chat_format
from rbln_cli.artifact.chat_format import ChatFormat
from rbln_cli.artifact.manifest import Module, our_name
from rbln_cli.artifact.tensors import Array, is_float, open_tensors
from rbln_cli.errors import RblnError, listing
from rbln_cli.graph import Graph
from rbln_cli.hub import client as hub
from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import read_json

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Beside a LoRA on the head, PEFT saves the head and the embedding table whole.
_COPY = re.compile(
    r"(?:base_model\.model\.)?((?:.*\.)?(?:lm_head|embed_tokens|word_embeddings))"
    r"(?:\.base_layer)?\.weight"
)
HEAD, TABLE = "decoder.lm_head", "decoder.embed_tokens"
_POOLER = "text.pooler.dense"  # BERT's, which "all-linear" takes in and no task reads
MERGE = "merge it into the model with PEFT's merge_and_unload, and compile the result"
# What a trainer saves beside an adapter, to say how its prompts were made.
PROMPT_FILES = (
    *chat_format.FILES,
    "tokenizer.json",
    "added_tokens.json",
    "preprocessor_config.json",
)

HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
HONOURED |= {"init_lora_weights"}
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
KNOWN = {*HONOURED, *UNSUPPORTED, *HARMLESS}
# The ways to initialise that leave the base weights alone.
PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

Shapes = Mapping[str, tuple[int, int] | None]  # each linear's outputs and inputs; None if unread


@dataclass(frozen=True)
class Update:
    """Adds scale * up @ down to a weight."""

    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Lora:
    updates: dict[str, Update]  # by our name for the layer
    name: str = ""
    chat: ChatFormat | None = None  # what it was trained under, where the model's differs
    notes: list[str] = field(default_factory=list)

    @cached_property
    def digests(self) -> dict[str, bytes]:
        """Of all that it changes (`decoder`), and of what it changes in the tower (`vision`)."""
        whole, vision = hashlib.sha256(), hashlib.sha256()
        for name, update in sorted(self.updates.items()):
            for digest in (whole, vision) if name.startswith("vision.") else (whole,):
                digest.update(f"{name} {update.scale} {update.up.dtype} {update.up.shape}".encode())
                digest.update(update.down.tobytes() + update.up.tobytes())
        return {"decoder": whole.digest(), "vision": vision.digest()}

    @property
    def rank(self) -> int:
        return max(len(update.down) for update in self.updates.values())

    @property
    def target_modules(self) -> list[str]:
        return sorted({layer.rpartition(".")[2] for layer in self.updates})

    def changes(self, role: str) -> bool:
        return any(name.startswith(f"{role}.") for name in self.updates)


def linear_shapes(graphs: Iterable[Graph], modules: Iterable[Module]) -> Shapes:
    return dict.fromkeys(name for module in modules for name in module.unread) | {
        name: (width, graph.values[op.inputs["x"]].width)
        for graph in graphs
        for op in graph.ops
        for name, width in op.parts.items()
    }


def fetch_adapter(location: hub.Location, progress: Progress = SILENT) -> Path:
    def choose(names: list[str]) -> list[str]:
        own = [name for name in (CONFIG, *WEIGHTS) if name in names][:2]
        return own + [name for name in PROMPT_FILES if name in names and own]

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
    prompting = [folder / name for name in PROMPT_FILES if (folder / name).is_file()]
    return [folder / CONFIG, weights[0], *prompting]


def open_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    config, weights, *others = adapter_files(folder)
    lfs.refuse_pointers([config, weights, *others], RblnError)
    try:
        return read_json(config, 1 << 24), open_tensors(weights)
    except (OSError, ValueError) as error:
        raise RblnError(f"cannot read {weights}: {error}; save or download it again") from None


def split_copies(
    config: dict[str, Any], tensors: dict[str, Array], prefixes: dict[str, str]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The adapter's own tensors; and by our names, those that should only repeat the model's."""
    matches = {} if config.get("modules_to_save") else {k: _COPY.fullmatch(k) for k in tensors}
    names = {
        key: our_name(f"{found[1]}.weight", prefixes) for key, found in matches.items() if found
    }
    copies = {name: tensors[key] for key, name in names.items() if name}
    return {key: tensor for key, tensor in tensors.items() if not names.get(key)}, copies


def read_lora(
    name: str,
    config: dict[str, Any],
    tensors: dict[str, Array],
    shapes: Shapes,
    prefixes: dict[str, str],
    scaling_factor: float = 1.0,
) -> Lora:
    def refuse(cause: str) -> RblnError:
        return RblnError(f"adapter '{name}' {cause}")

    if config.get("peft_type", "LORA") != "LORA":
        raise refuse(f"is {config['peft_type']}, and only LORA is supported; {MERGE}")
    if options := [option for option in UNSUPPORTED if config.get(option)]:
        options = [option.replace("use_dora", "DoRA (use_dora)") for option in options]
        raise refuse(f"uses {listing(options)}, which is not supported; {MERGE}")
    if str(start := config.get("init_lora_weights")).lower() not in PLAIN_STARTS:
        raise refuse(
            f"has init_lora_weights '{start}', which is not known to leave the base weights as "
            f"they are; {MERGE}"
        )

    pairs: dict[str, dict[str, Array]] = {}
    for key, tensor in tensors.items():
        if match := _KEY.fullmatch(key):
            pairs.setdefault(match[1], {})[match[2]] = tensor
    if others := [key for key in tensors if not _KEY.fullmatch(key)]:
        kind = "modules_to_save" if config.get("modules_to_save") else "not LoRA matrices"
        raise refuse(f"has tensors that cannot be applied ({kind}): {listing(others)}; {MERGE}")
    if not pairs:
        raise refuse("has no tensors; save it again")
    layers = {module: our_name(module + ".", prefixes) or "." for module in pairs}
    shapes = {_POOLER: None, **shapes}
    if HEAD not in shapes and TABLE in shapes:  # the head is the table, read as a linear
        layers = {m: f"{TABLE}." if layer == f"{HEAD}." else layer for m, layer in layers.items()}
    if unknown := [module for module, layer in layers.items() if layer[:-1] not in shapes]:
        raise refuse(
            f"changes layers that this model lacks or cannot adapt: {listing(unknown)}; check "
            f"that it was trained on this model, or {MERGE}"
        )

    updates = {}
    for module, pair in pairs.items():
        layer = layers[module][:-1]
        if len(pair) != 2 or layer in updates:
            raise refuse(f"needs exactly one lora_A and one lora_B for {module}; save it again")
        try:
            rank = int(_for_module(config, "rank_pattern", module, config.get("r", 8)))
            alpha = float(_for_module(config, "alpha_pattern", module, config.get("lora_alpha", 8)))
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise refuse(f"has a bad rank, alpha or pattern in {CONFIG}: {error}") from None
        if (shape := shapes[layer]) is None:
            continue
        outputs, inputs = shape
        found, needed = (pair["A"].shape, pair["B"].shape), ((rank, inputs), (outputs, rank))
        if found != needed or not all(map(is_float, pair.values())):
            raise refuse(
                f"does not fit this model: {module} has shapes {found[0]} and {found[1]}, and rank "
                f"{rank} here needs {needed[0]} and {needed[1]}; use the model it was trained on"
            )
        updates[layer] = Update(pair["A"], pair["B"], scale * scaling_factor)
    if not updates:
        raise refuse("changes only layers that this model does not read, so it would do nothing")
    notes = []
    if keys := [key for key, value in config.items() if key not in KNOWN and value]:
        notes.append(
            f"Adapter '{name}' has {listing(keys)} in its {CONFIG}, which rbln does not know and "
            "ignores; `rbln verify --adapter` shows whether the answers still match"
        )
    return Lora(updates, name, notes=notes)


def _for_module(config: dict[str, Any], table: str, module: str, default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of a module's name, from a dot on."""
    for pattern, value in (config.get(table) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return default
