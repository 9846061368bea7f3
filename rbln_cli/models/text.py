"""The one text transformer, in its two uses: a Decoder continues sequences from a cache, and a
TextEncoder takes whole texts, packed end to end with no padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rbln_cli.errors import RecipeError
from rbln_cli.models import ops
from rbln_cli.models.layers import Assembly, Linear, Names, Sensitivity, Table, parameter
from rbln_cli.models.transformer import (
    EncoderStates,
    Layer,
    LayerConfig,
    Outputs,
    Uncached,
    numbered,
)


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    names: Names  # a part that is not named is not there
    layer: LayerConfig
    vocab_size: int
    max_positions: int
    windows: tuple[int | None, ...]  # for each layer; None where it sees the whole context
    frequencies: Mapping[int | None, Tensor] = field(default_factory=dict)  # RoPE's, by window
    causal: bool = True
    embed_size: int | None = None  # if it is not the layers' width
    embed_scale: float = 1.0
    position_offset: int = 0  # rows that a table of positions skips
    token_types: int = 0
    tied_head: bool = True
    logit_softcap: float | None = None

    @property
    def hidden_size(self) -> int:
        """The width of what goes in and comes out."""
        return self.embed_size or self.layer.hidden_size


def rope_frequencies(config: Any, head_dim: int, layer_type: str | None = None) -> Tensor:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = rope["rope_type"]
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise RecipeError(f"RoPE of {rope} is not supported; default, linear and llama3 are")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[0]


class TextTransformer(Assembly):
    def __init__(self, config: TextConfig) -> None:
        outer, inner = config.hidden_size, config.layer.hidden_size
        super().__init__(
            config.names,
            tokens=partial(Table, config.vocab_size, outer),
            project_in=partial(Linear, outer, inner, False),
            token_types=partial(Table, config.token_types, inner),
            positions=partial(Table, config.max_positions + config.position_offset, inner),
            embed_norm=config.layer.norm,
            layers=lambda: nn.ModuleList(Layer(config.layer) for _ in config.windows),
            norm=config.layer.norm,
            project_out=partial(Linear, inner, outer, False),
        )
        self.config = config
        for window, frequencies in config.frequencies.items():
            self.register_buffer(f"rope_{window or 'global'}", frequencies, persistent=False)

    def embed(
        self, ids: Tensor, given: Tensor | None, positions: Tensor, types: Tensor | None = None
    ) -> Tensor:
        x = ops.embed(ids, given, self["tokens"].weight, self.config.embed_scale)
        x = self.through("project_in", x)
        if types is not None and "token_types" in self:
            x = ops.add_positions(x, self["token_types"].weight, types)
        if "positions" in self:
            table, offset = self["positions"].weight, self.config.position_offset
            x = ops.add_positions(x, table, positions, offset)
        return self.through("embed_norm", x)

    def transform(
        self,
        x: Tensor,
        positions: Tensor,
        attention: Callable[[Tensor, Tensor, Tensor, int | None], Tensor],
        source: EncoderStates | None = None,
        keep: Tensor | None = None,
    ) -> list[Tensor]:
        """What goes into each layer, and then the result, in which only the rows of `keep` are."""
        angles = {
            window: ops.rotary_angles(positions, getattr(self, f"rope_{window or 'global'}"))
            for window in self.config.frequencies
        }

        def attend(window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if angles:
                q, k = ops.rotary(q, angles[window]), ops.rotary(k, angles[window])
            return attention(q, k, v, window)

        states = []
        for layer, window in zip(self["layers"], self.config.windows, strict=True):
            states.append(x)
            last = len(states) == len(self.config.windows)
            # Past the last attention, no row affects another: those not wanted are dropped.
            x = layer(x, partial(attend, window), source, keep if last and not source else None)
        x = ops.select_rows(x, keep) if source and keep is not None else x
        return [*states, self.through("project_out", self.through("norm", x))]


class Decoder(TextTransformer):
    def __init__(self, config: TextConfig, head_bias: bool = False) -> None:
        super().__init__(config)
        if not config.tied_head:
            self.lm_head = Table(config.vocab_size, config.hidden_size)
        self.final_logits_bias = parameter(config.vocab_size) if head_bias else None
        self._mark_sensitive_linears()

    def _mark_sensitive_linears(self) -> None:
        """int4 suits only the linears that read a norm's output. The last two of those, as fused,
        are left out too: they would cost a tenth of the error for a thirtieth of the size."""
        norm_first = self.config.layer.norm_first
        self.set_sensitivity(Sensitivity.MEDIUM, "project_in", "project_out")
        if not norm_first:
            for layer in self["layers"][:1]:
                layer.set_sensitivity(Sensitivity.MEDIUM, "q", "k", "v")
        project_out_reads_norm = "project_out" in self and ("norm" in self or not norm_first)
        for layer in self["layers"][-1:]:
            layer.set_sensitivity(Sensitivity.MEDIUM, "gate", "up")
            if not project_out_reads_norm:
                layer.set_sensitivity(Sensitivity.MEDIUM, "q", "k", "v")

    def forward(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor,
        cache_position: Tensor,
        attention_end: Tensor,
        query_position: Tensor,
    ) -> Outputs:
        x = self.embed(input_ids, inputs_embeds, cache_position)
        return self.decode(x, cache_position, attention_end, query_position)

    def decode(
        self,
        x: Tensor,
        positions: Tensor,
        ends: Tensor,
        wanted: Tensor,
        source: EncoderStates | None = None,
    ) -> Outputs:
        """Outputs have a row for each row that `wanted` lists."""
        config, layer = self.config, self.config.layer

        def attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            shape = layer.head_dim, layer.attention_scale
            return ops.paged_attention(q, k, v, positions, ends, *shape, window, layer.softcap)

        *earlier, last = self.transform(x, positions, attention, source, wanted)
        head = self["tokens"] if config.tied_head else self.lm_head
        logits = ops.linear(last, head.weight, self.final_logits_bias)
        if config.logit_softcap:
            logits = ops.activate(logits, "tanh", config.logit_softcap)
        states = [ops.select_rows(state, wanted) for state in earlier]
        return numbered("hidden_states", states) | {"last_hidden_state": last, "logits": logits}


class Packed(NamedTuple):
    """A TextEncoder's inputs. The compiler drops those that a family does not use."""

    input_ids: Tensor
    inputs_embeds: Tensor
    position_ids: Tensor
    token_type_ids: Tensor
    sequence_ids: Tensor  # which text each row belongs to
    decoder_input_ids: Tensor
    query_position: Tensor  # the rows that a head is wanted for


class TextEncoder(TextTransformer):
    """A family with a head overrides `read`."""

    takes_embeddings = False

    def forward(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor,
        position_ids: Tensor,
        token_type_ids: Tensor,
        sequence_ids: Tensor,
        decoder_input_ids: Tensor,
        query_position: Tensor,
    ) -> Outputs:
        given = (position_ids, token_type_ids, sequence_ids, decoder_input_ids, query_position)
        return self.encode(Packed(input_ids, inputs_embeds, *given))

    def encode(self, rows: Packed, source: EncoderStates | None = None) -> Outputs:
        config, given = self.config, rows.inputs_embeds if self.takes_embeddings else None
        # Weights are as wide as the longest text, which is out of reach where RoPE sets no bound.
        keys = None if config.frequencies else config.max_positions
        attention = Uncached(config.layer, keys, rows.sequence_ids, config.causal)
        x = self.embed(rows.input_ids, given, rows.position_ids, rows.token_type_ids)
        states = self.transform(x, rows.position_ids, attention, source)
        found = numbered("hidden_states", states) | numbered("attentions", attention.weights)
        return found | {"last_hidden_state": states[-1]}
