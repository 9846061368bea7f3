"""manifest.json: everything that the run half needs to know about an artifact."""

from typing import Any, Literal

from msgspec import Struct

from rbln_cli.graph import Count, Index, Offset
from rbln_cli.version import __version__

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
VENDOR_CONFIG = "rbln_config.json"
WEIGHTS = "weights.safetensors"


class File(Struct, frozen=True, kw_only=True):
    size_bytes: Offset
    sha256: str


class Source(Struct, frozen=True, kw_only=True):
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


class Vision(Struct, frozen=True, kw_only=True):
    processor: str
    image_size: Count  # a tile's side, in pixels
    tokens_per_tile: Count
    image_token_id: Index
    two_way: bool  # whether a tile's tokens all see each other


class Adapter(Struct, frozen=True, kw_only=True):
    path: str
    scaling_factor: float
    rank: Count
    target_modules: list[str]
    size_bytes: Offset
    merged: bool = False  # into the weights, so it is always on


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    rbln_version: str = __version__
    target: str
    task: str
    architecture: str
    dtype: str
    recipe: dict[str, Any] = {}
    source: Source = Source()
    modules: dict[str, Module]  # by role: decoder, vision
    # From the starts of tensor names in checkpoints and adapters to the starts of ours.
    prefixes: dict[str, str]
    decoder: Decoder
    vision: Vision | None = None
    adapters: dict[str, Adapter] = {}
    files: dict[str, File] = {}


def our_name(name: str, prefixes: dict[str, str]) -> str | None:
    """What we call a checkpoint's tensor. The longest prefix decides."""
    start = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)
    return None if start is None else prefixes[start] + name.removeprefix(start)
