"""manifest.json: everything that a run needs to know about an artifact."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from rbln_cli.graph import Count, Index, Offset
from rbln_cli.sampling import MAX_STEPS
from rbln_cli.units import parse_budget
from rbln_cli.version import __version__

FORMAT_VERSION = 2  # the newest that can be read
MANIFEST = "manifest.json"
VENDOR_CONFIG = "rbln_config.json"
WEIGHTS = "weights.safetensors"
DENSE = "dense.safetensors"
MIXED = "mixed"
SCHEDULER = "scheduler/scheduler_config.json"

MatrixFormat = Literal[
    "int4", "int5", "int4+int2", "int6", "int4+int4", "int8", "bfloat16", "float16", "float32"
]
Activation = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "silu", "softmax"]
EvenSize = Annotated[int, Meta(ge=4, le=1 << 14, multiple_of=2)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Strict(Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown key is refused, since ignoring it could change an answer."""


class File(Strict, frozen=True, kw_only=True):
    size_bytes: Offset
    sha256: str


class Provenance(Strict, frozen=True, kw_only=True):
    """What a compile read. `verify` looks for the checkpoint here; a run needs none of it."""

    model: str = ""
    revision: str | None = None
    files: dict[str, str] = {}  # the SHA-256 of each
    adapters: dict[str, dict[str, str]] = {}  # the same, for each adapter


class Budget(Strict, frozen=True, kw_only=True):
    """How a decoder spent `quantization.bits`. Its graphs say the same of each op, for the run."""

    bits: float  # the most that the recipe allowed
    mean_bits: float
    estimated_kl: float | None  # None until it is calibrated, as in a dry run
    formats: dict[str, str]  # by the name of each matrix's first part
    shares: Annotated[dict[MatrixFormat, Share], Meta(min_length=1)]  # of weights, narrowest first


class Module(Strict, frozen=True, kw_only=True):
    """A folder with graphs over one weights file."""

    folder: str
    graphs: list[str]
    parameters: Offset
    format: str  # MIXED if it has a budget
    weights_bytes: Offset
    activation_bytes: Offset  # what a step touches, unless it wants every row's logits
    # Linears that no output depends on, which an adapter may still change. A name that ends in a
    # dot stands for all that start with it.
    unread: list[str] = []
    lookup_bytes: Offset = 0  # of the weights: tables that stay on disk, but for the rows in use
    budget: Budget | None = None

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


class Cache(Strict, frozen=True, kw_only=True, omit_defaults=True):
    """What one op remembers from step to step.

    A paged cache has a key and a value for each token of a sequence, and a cross cache has them for
    each token of an encoder's output. A state is `heads * head_dim` float32 numbers for a whole
    sequence, however long.
    """

    kind: Literal["paged", "cross", "state"]
    heads: Count
    head_dim: Count
    window: Count | None = None


class Decoder(Strict, frozen=True, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    kv_heads: Count  # this and `head_dim` are the usual layer's; `caches` has each one's own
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
    caches: list[Cache] = []  # ops name them by number; format1.py supplies any that are not listed
    state_snapshots: Index = 0  # kept for the prefix cache, besides running requests' states
    position_axes: Literal[1, 2, 3] = 1  # engine/positions.py gives their meaning
    long_rope_after: Count | None = None  # a longer sequence takes LongRoPE's long frequencies
    deepstack_layers: Index = 0  # layers that take a row of their own for each image token
    takes_embeddings: bool = True  # whether `inputs_embeds` may stand in for a text's ids

    @property
    def embeds_width(self) -> int:
        return self.hidden_size * (1 + self.deepstack_layers)

    def __post_init__(self) -> None:
        if self.memory_budget:
            parse_budget(self.memory_budget, 1)
        if any(cache.window and cache.kind != "paged" for cache in self.caches):
            raise ValueError("only a paged cache has a window")
        if (self.position_axes == 2) != bool(self.long_rope_after):
            raise ValueError("LongRoPE, and nothing else, has two position axes")


class Text(Strict, frozen=True, kw_only=True):
    """A text encoder, which takes whole texts and has no KV cache."""

    vocab_size: Count
    hidden_size: Count
    max_positions: Count
    token_types: Index
    max_seq_len: Count
    batch_size: Count
    step_rows: Count  # tokens in one step, of however many texts
    padding_id: Index | None = None  # see `positions`

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    def positions(self, ids: Sequence[int]) -> list[int]:
        """RoBERTa counts from after its padding token's id, which is also that token's position."""
        counter = itertools.count(self.first_position)
        return [id if id == self.padding_id else next(counter) for id in ids]


class Patches(Strict, frozen=True, kw_only=True):
    """How a tower that takes an image of any shape is fed: see prompt/images/patches.py."""

    size: Count  # of a patch's side, in pixels
    merge: Count  # a token is a square of this many patches a side
    default_tokens: Count  # an image's budget, unless a request gives another
    window: Count | None = None  # in tokens: the side of the squares that some layers stay in
    table_side: Count | None = None  # of a position table that is stretched over the image


class Vision(Strict, frozen=True, kw_only=True):
    """With `patches`, a tile is a whole image. `height` and `width` are then one token's, and
    `tokens_per_tile` is the most that an image may have."""

    processor: str
    height: Count  # of a tile, in pixels
    width: Count
    tokens_per_tile: Count
    image_token_id: Index | None = None  # the placeholder token that image features replace
    bidirectional: bool = field(default=False, name="two_way")  # attention within a tile
    patches: Patches | None = None


class Dense(Strict, frozen=True, kw_only=True):
    """A linear that a pooled vector goes through. Its tensors are in DENSE, under its folder."""

    folder: str  # in the checkpoint
    in_features: Count
    out_features: Count
    bias: bool
    activation: Activation
    residual: bool

    def shapes(self) -> dict[str, tuple[int, ...]]:
        matrix = (self.out_features, self.in_features)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": matrix}
        if self.bias:
            shapes["linear.bias"] = (self.out_features,)
        if self.residual and self.in_features != self.out_features:
            shapes["residual.weight"] = matrix
        return shapes


class Embedding(Strict, frozen=True, kw_only=True):
    """How a text's hidden states are pooled into one vector."""

    pooling: Literal["mean", "mean_sqrt_len", "weighted_mean", "max", "cls", "last", "end"] = "mean"
    end_token_id: Index | None = None  # the token that `end` pooling takes; None: the highest id
    decoder_start_id: Index | None = None
    normalize: bool = False
    prefix: str = ""
    lower_case: bool = False
    logit_scale: float | None = None  # from cosines to logits
    messages: Literal["flat", "structured"] | None = None  # if set, the chat template is applied
    add_generation_prompt: bool = False
    include_prompt: bool = True  # whether the tokens of `prefix` are pooled
    dimensions: Count | None = None  # a vector is truncated to this, after it is normalized
    prompts: dict[str, str] | None = None  # each can replace `prefix`; None if they were not kept
    dense: list[Dense] = []


class Classes(Strict, frozen=True, kw_only=True):
    """What the logits of a head that classes texts, pairs of texts or tokens mean."""

    labels: Annotated[list[str], Meta(min_length=1)]
    activation: Activation  # from logits to scores
    prefix: str = ""  # of a query


class PromptEncoder(Strict, frozen=True, kw_only=True):
    """One of a pipeline's text encoders."""

    vocab_size: Count
    hidden_size: Count
    pooled_size: Count | None  # if it also gives one row for the whole prompt
    end_token_id: Index | None  # the token whose row that is; None: the highest id


class Diffusion(Strict, frozen=True, kw_only=True):
    """A pipeline: its text encoders' rows steer a UNet, whose latents a VAE turns into pixels."""

    latent_channels: Count
    latent_size: tuple[Count, Count]
    vae_scale: Count  # the pixels along a side of one latent
    scaling_factor: Annotated[float, Meta(gt=0)]  # the UNet's latents are the VAE's, times this
    latents_mean: tuple[float, ...] | None  # for each channel, if they are normalised first
    latents_std: tuple[float, ...] | None
    text_encoders: Annotated[dict[str, PromptEncoder], Meta(min_length=1)]  # by role
    prompt_tokens: Count
    zeros_for_no_prompt: bool  # whether no negative prompt is zeros, or else an empty text
    # The widths of sinusoidal embeddings: of the timestep, of the guidance scale if the UNet was
    # distilled to take it, and of each of `time_ids` if it takes those.
    timestep_size: EvenSize
    guidance_size: EvenSize | None
    side_size: EvenSize | None
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)]  # this and the next are a request's defaults
    guidance_scale: float

    @property
    def roles(self) -> list[str]:
        return [*self.text_encoders, "unet", "vae"]

    @property
    def image_size(self) -> tuple[int, int]:
        return self.latent_size[0] * self.vae_scale, self.latent_size[1] * self.vae_scale

    @property
    def is_xl(self) -> bool:
        return self.side_size is not None

    @property
    def time_ids(self) -> list[int]:
        """What XL is told of the image: its original size, the corner of its crop, and its size."""
        return [*self.image_size, 0, 0, *self.image_size]

    @property
    def prompt_width(self) -> int:
        return sum(encoder.hidden_size for encoder in self.text_encoders.values())

    @property
    def pooled_size(self) -> int | None:
        return [*self.text_encoders.values()][-1].pooled_size

    def is_guided(self, guidance_scale: float) -> bool:
        """Whether each step runs the UNet for a negative prompt too."""
        return guidance_scale > 1 and not self.guidance_size

    def __post_init__(self) -> None:
        if any(
            len(each) != self.latent_channels
            for each in (self.latents_mean, self.latents_std)
            if each
        ):
            raise ValueError("the latents' mean or deviation lacks a channel")
        if self.is_xl != bool(self.pooled_size):
            raise ValueError("XL, and nothing else, has a pooled prompt")


class Adapter(Strict, frozen=True, kw_only=True):
    path: str
    scaling_factor: float
    rank: Count
    target_modules: list[str]
    size_bytes: Offset
    merged: bool = False  # into the weights, so it is always on
    has_chat_format: bool = False  # its folder has its own template or named tokens


class Manifest(Strict, frozen=True, kw_only=True):
    format_version: int = 1  # the oldest that can hold it: see format1.py
    rbln_version: str = __version__
    target: str
    task: str
    architecture: str
    dtype: str
    recipe: dict[str, Any] = {}  # see recipe_keys.py
    source: Provenance = Provenance()
    modules: dict[str, Module]  # by role: decoder, text, vision, or those of a pipeline
    # Maps the prefixes of tensor names in checkpoints and adapters to ours.
    prefixes: dict[str, str]
    decoder: Decoder | None = None
    text: Text | None = None
    vision: Vision | None = None
    embedding: Embedding | None = None
    classes: Classes | None = None
    diffusion: Diffusion | None = None
    adapters: dict[str, Adapter] = {}
    caveats: list[str] = []  # how it differs from its checkpoint; each is noted at every load
    files: dict[str, File] = {}

    @property
    def runner(self) -> Literal["engine", "seq2seq", "encoder", "diffuser"]:
        """Which interface of engine/protocols.py every target runs it through."""
        if self.diffusion:
            return "diffuser"
        if self.decoder:
            return "seq2seq" if self.text else "engine"
        return "encoder"

    def __post_init__(self) -> None:
        described = {role for role in ("decoder", "text", "vision") if getattr(self, role)}
        described.update(self.diffusion.roles if self.diffusion else ())
        if not described or described != self.modules.keys():
            raise ValueError(f"its modules {sorted(self.modules)} are not those that it describes")


def our_name(name: str, prefixes: dict[str, str]) -> str | None:
    """What we call a checkpoint's tensor. The longest prefix decides."""
    prefix = max(filter(name.startswith, prefixes), key=len, default=None)
    return None if prefix is None else prefixes[prefix] + name.removeprefix(prefix)


def listed_files(manifest: bytes) -> set[str] | None:
    """What a manifest of any release lists; None if it is some other program's manifest.json."""
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        content = json.loads(manifest)
        if "rbln_version" in content:
            return set(content["files"].keys())
    return None
