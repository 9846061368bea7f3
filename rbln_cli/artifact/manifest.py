"""manifest.json: everything that the run half needs to know about an artifact."""

import json
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, field

from rbln_cli.graph import Count, Index, Offset
from rbln_cli.units import parse_budget
from rbln_cli.version import __version__

FORMAT_VERSION = 2  # the newest that can be read
MANIFEST = "manifest.json"
VENDOR_CONFIG = "rbln_config.json"
WEIGHTS = "weights.safetensors"
_ROLES = {
    "chat": [{"decoder"}, {"decoder", "vision"}],
    "embed": [{"text"}, {"vision"}, {"text", "vision"}],
    "fill-mask": [{"text"}],
    "answer": [{"text"}],
    "classify": [{"text", "vision"}],
    "retrieve": [{"text", "vision"}],
    "summarize": [{"text", "decoder"}],
    "depth": [{"vision"}],
}


class File(Struct, frozen=True, kw_only=True):
    size_bytes: Offset
    sha256: str


class Provenance(Struct, frozen=True, kw_only=True):
    """What a compile read. `verify` looks for the checkpoint here; a run needs none of it."""

    model: str = ""
    revision: str | None = None
    files: dict[str, str] = {}  # the SHA-256 of each
    adapters: dict[str, dict[str, str]] = {}  # the same, for each adapter


class Module(Struct, frozen=True, kw_only=True):
    """A folder with graphs over one weights file."""

    folder: str
    graphs: list[str]
    parameters: Offset
    format: str
    weights_bytes: Offset
    activation_bytes: Offset  # what a step touches, unless it asks for every row's logits
    unread: list[str] = []  # linears that no output depends on, which an adapter may still change

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


class Decoder(Struct, frozen=True, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    kv_heads: Count
    head_dim: Count
    windows: list[Count | None]  # for each layer; None where it sees the whole context
    max_seq_len: Count
    batch_size: Count
    decoder_batch_sizes: list[Count]
    prefill_chunk_size: Count
    image_prefill_chunk_size: Count | None
    kvcache_block_size: Count
    kvcache_num_blocks: Count | None  # None: fitted to memory at load
    memory_budget: str | None
    cache_format: Literal["float32", "float16", "bfloat16", "fp8"]

    def __post_init__(self) -> None:
        if self.memory_budget:
            parse_budget(self.memory_budget, 1)


class Text(Struct, frozen=True, kw_only=True):
    """A model that reads whole texts, with no cache."""

    vocab_size: Count
    hidden_size: Count
    max_positions: Count
    token_types: Index
    max_seq_len: Count
    batch_size: Count
    step_rows: Count  # tokens in one step, of however many texts


class Vision(Struct, frozen=True, kw_only=True):
    processor: str
    height: Count  # of a tile, in pixels
    width: Count
    tokens_per_tile: Count
    image_token_id: Index | None = None  # if its rows stand in for tokens
    bidirectional: bool = field(default=False, name="two_way")  # among a tile's tokens


class Embedding(Struct, frozen=True, kw_only=True):
    """How a text's rows become one vector."""

    pooling: Literal["mean", "mean_sqrt_len", "weighted_mean", "max", "cls", "last", "end"] = "mean"
    end_token_id: Index | None = None  # whose row `end` takes; None for the highest id
    decoder_start_id: Index | None = None
    normalize: bool = False
    prefix: str = ""
    lower_case: bool = False
    logit_scale: float | None = None  # from cosines to logits
    # The rest need format 2.
    messages: Literal["flat", "structured"] | None = None  # a text goes through the chat template
    add_generation_prompt: bool = False
    include_prompt: bool = True  # whether the rows of `prefix` are pooled
    dimensions: Count | None = None  # a vector is cut to so many, after it is normalized


class Adapter(Struct, frozen=True, kw_only=True):
    path: str
    scaling_factor: float
    rank: Count
    target_modules: list[str]
    size_bytes: Offset
    merged: bool = False  # into the weights, so it is always on
    has_chat_format: bool = False  # its folder has its own template or named tokens; format 2


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = 1
    rbln_version: str = __version__
    target: str
    task: str
    architecture: str
    dtype: str
    recipe: dict[str, Any] = {}
    source: Provenance = Provenance()
    modules: dict[str, Module]  # by role: decoder, text, vision
    # From the starts of tensor names in checkpoints and adapters to the starts of ours.
    prefixes: dict[str, str]
    decoder: Decoder | None = None
    text: Text | None = None
    vision: Vision | None = None
    embedding: Embedding | None = None
    adapters: dict[str, Adapter] = {}
    caveats: list[str] = []  # how it differs from its checkpoint; each is said at every load
    files: dict[str, File] = {}

    def __post_init__(self) -> None:
        described = {role for role in ("decoder", "text", "vision") if getattr(self, role)}
        if described != self.modules.keys() or described not in _ROLES.get(self.task, ()):
            raise ValueError(f"its modules do not suit the task '{self.task}'")

    @property
    def needed_format(self) -> int:
        """Readers of format 1 pass over keys that they do not know, and would answer wrongly."""
        own = self.embedding or Embedding()
        is_new = own.messages or own.dimensions or own.pooling == "weighted_mean"
        is_new = is_new or not own.include_prompt
        return 2 if is_new or any(a.has_chat_format for a in self.adapters.values()) else 1


def our_name(name: str, prefixes: dict[str, str]) -> str | None:
    """What we call a checkpoint's tensor. The longest prefix decides."""
    start = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)
    return None if start is None else prefixes[start] + name.removeprefix(start)


def listed_files(manifest: bytes) -> set[str] | None:
    """What a manifest of any release lists; None if it is some other program's manifest.json."""
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        content = json.loads(manifest)
        if "rbln_version" in content:
            return set(content["files"].keys())
    return None
