"""The text transformer, in its two uses: a Decoder continues sequences from a KV cache, and a
TextEncoder takes whole texts, packed end to end with no padding."""

from __future__ import annotations  # while torch.fx traces, `Tensor` is a wrapper, not the class

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Cache
from rbln_cli.models import delta_net, ops
from rbln_cli.models.config import LayerConfig, TextConfig
from rbln_cli.models.layers import Linear, MappedModule, Sensitivity, Table, make_norm, parameter
from rbln_cli.models.transformer import CrossAttention, EncoderAttention, Layer, Outputs, numbered

# From a layer, its q, k and v, and which of the rows q has (None for all), to the heads' outputs.
LayerAttention = Callable[[Layer, Tensor, Tensor, Tensor, Tensor | None], Tensor]


def plan_caches(config: TextConfig) -> tuple[list[Cache], list[int]]:
    """A decoder's caches, and the number of each layer's first. Cross-attention's come last."""
    caches: list[Cache] = []
    numbers: list[int] = []
    for layer in config.layers:
        if layer.shares_kv_of is not None:
            numbers.append(numbers[layer.shares_kv_of])
            continue
        numbers.append(len(caches))
        heads, head_dim = layer.kv_heads, layer.head_dim
        paged = Cache(kind="paged", heads=heads, head_dim=head_dim, window=layer.window)
        caches += delta_net.states(layer) if layer.delta_net else [paged]
    for layer in config.layers:
        if "cross_q" in layer.names:
            caches.append(Cache(kind="cross", heads=layer.kv_heads, head_dim=layer.head_dim))
    return caches, numbers


class TextTransformer(MappedModule):
    layer_class: Callable[[LayerConfig, int], Layer] = Layer

    def __init__(
        self, config: TextConfig, **more_parts: Callable[[], nn.Module | nn.Parameter]
    ) -> None:
        _, cache_numbers = plan_caches(config)
        embed_size, width = config.hidden_size, config.layer.hidden_size
        super().__init__(
            config.names,
            tokens=partial(Table, config.vocab_size, embed_size),
            project_in=partial(Linear, embed_size, width, bias=False),
            token_types=partial(Table, config.token_types, width),
            positions=partial(Table, config.position_rows, width),
            embed_norm=partial(make_norm, config.layer),
            layers=lambda: nn.ModuleList(map(self.layer_class, config.layers, cache_numbers)),
            norm=partial(make_norm, config.layer),
            project_out=partial(Linear, width, embed_size, bias=False),
            **more_parts,
        )
        self.config = config
        for window, rope in config.ropes.items():
            self.register_buffer(f"rope_{window or 'global'}", rope.frequencies, persistent=False)

    def embed(
        self, ids: Tensor, embeds: Tensor | None, positions: Tensor, types: Tensor | None = None
    ) -> Tensor:
        x = ops.embed(ids, embeds, self["tokens"].weight, self.config.embed_scale)
        x = self.maybe_apply("project_in", x)
        if types is not None and "token_types" in self:
            x = ops.add_positions(x, self["token_types"].weight, types)
        if "positions" in self:
            table = self["positions"].weight
            x = ops.add_positions(x, table, positions, self.config.position_offset)
        return self.maybe_apply("embed_norm", x)

    def run_layers(
        self,
        x: Tensor,
        positions: Tensor,
        attention: LayerAttention,
        cross: CrossAttention | None = None,
        kept_rows: Tensor | None = None,
        layer_inputs: Mapping[int, Tensor] = {},
    ) -> list[Tensor]:
        """Returns each layer's input, and then the last hidden state, of `kept_rows` or of all."""
        layers = self.config.layers
        angles = self._angles(positions)
        keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}  # by cache
        rows = None  # those that `x` still has, if it has dropped any

        def select(t: Tensor, index: Tensor | None) -> Tensor:
            return t if index is None else ops.select_rows(t, index)

        def rotate(t: Tensor, layer: LayerConfig) -> Tensor:
            if layer.rope is None:
                return t
            head_dim = layer.head_dim if layer.rope.width < layer.head_dim else None
            return ops.rotary(t, select(angles[layer.window], rows), head_dim)

        def attend(layer: Layer, q: Tensor, *own: Tensor) -> Tensor:
            q = rotate(q, layer.config)
            if own:
                keys_and_values[layer.cache] = rotate(own[0], layer.config), own[1]
            return attention(layer, q, *keys_and_values[layer.cache], rows)

        # Once the last cache is written, no row affects another, so the rest can be dropped there.
        writers = [number for number, layer in enumerate(layers) if layer.shares_kv_of is None]
        last_writer = None if cross else writers[-1]
        states = []
        for number, layer in enumerate(self["layers"]):
            states.append(select(x, kept_rows) if rows is None else x)
            extra = select(layer_inputs[number], rows) if number in layer_inputs else None
            drops_rows = number == last_writer
            x = layer(x, partial(attend, layer), cross, kept_rows if drops_rows else None, extra)
            if drops_rows:
                rows = kept_rows
        if cross:
            x = select(x, kept_rows)
        return [*states, self.maybe_apply("project_out", self.maybe_apply("norm", x))]

    def _angles(self, positions: Tensor) -> dict[int | None, Tensor]:
        angles = {}
        for window, rope in self.config.ropes.items():
            frequencies = getattr(self, f"rope_{window or 'global'}")
            scale = None if rope.scale == 1 else float(rope.scale)
            angles[window] = ops.rotary_angles(positions, frequencies, scale)
        return angles


class Decoder(TextTransformer):
    def __init__(self, config: TextConfig, tied_head: bool, head_bias: bool = False) -> None:
        super().__init__(config)
        self.lm_head = None if tied_head else Table(config.vocab_size, config.hidden_size)
        self.final_logits_bias = parameter(config.vocab_size) if head_bias else None
        self._mark_sensitive_linears()

    def _mark_sensitive_linears(self) -> None:
        """int4 suits only a linear whose input is a norm's output; the others stay in int8.

        So do the last two fused linears that would qualify, which as int4 would cause a tenth of
        the error and save a thirtieth of the size. They are the last layer's gate and up, and
        either `project_out`, where that follows a norm, or else the last layer's q, k and v.
        """
        norm_first = self.config.layer.norm_first
        self.set_sensitivity(Sensitivity.MEDIUM, "project_in", "project_out")
        if not norm_first:  # no norm comes before the first layer's attention
            for layer in self["layers"][:1]:
                layer.set_sensitivity(Sensitivity.MEDIUM, "q", "k", "v")
        project_out_reads_norm = "project_out" in self and ("norm" in self or not norm_first)
        for layer in self["layers"][-1:]:
            layer.set_sensitivity(Sensitivity.MEDIUM, "gate", "up", "gate_up")
            if not project_out_reads_norm:
                layer.set_sensitivity(Sensitivity.MEDIUM, "q", "k", "v", "qkv")

    def forward(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor,
        cache_position: Tensor,
        attention_end: Tensor,
        query_position: Tensor,
        position_ids: Tensor | None = None,  # for RoPE, if a token has several positions
    ) -> Outputs:
        hidden, deepstack = self.config.hidden_size, self.config.deepstack_layers
        embeds = ops.slice_columns(inputs_embeds, 0, hidden) if deepstack else inputs_embeds
        x = self.embed(input_ids, embeds, cache_position)
        return self.decode(
            x,
            cache_position,
            attention_end,
            query_position,
            rope_positions=position_ids if self.config.position_axes > 1 else None,
            layer_inputs=self.layer_inputs(input_ids, inputs_embeds, x),
        )

    def layer_inputs(self, ids: Tensor, embeds: Tensor, x: Tensor) -> dict[int, Tensor]:
        """By layer. With deepstack, an image's rows also hold features for the next few layers."""
        hidden = self.config.hidden_size
        return {
            number: ops.mask_rows(ops.slice_columns(embeds, number * hidden, hidden), ids)
            for number in range(1, self.config.deepstack_layers + 1)
        }

    def decode(
        self,
        x: Tensor,
        positions: Tensor,
        ends: Tensor,
        query_position: Tensor,
        cross: CrossAttention | None = None,
        rope_positions: Tensor | None = None,
        layer_inputs: Mapping[int, Tensor] = {},
    ) -> Outputs:
        """The outputs have only the rows that `query_position` lists."""

        def attention(layer: Layer, q: Tensor, k: Tensor, v: Tensor, rows: Tensor | None) -> Tensor:
            config = layer.config
            return ops.paged_attention(
                q,
                k,
                v,
                positions,
                None if config.causal_images else ends,
                config.head_dim,
                config.attention_scale,
                config.window,
                config.softcap,
                layer.cache,
                layer.get("sinks"),
                rows,
            )

        rotated_by = positions if rope_positions is None else rope_positions
        *states, last = self.run_layers(
            x, rotated_by, attention, cross, query_position, layer_inputs
        )
        head = self.lm_head or self["tokens"]
        logits = ops.linear(last, head.weight, self.final_logits_bias)
        if self.config.logit_softcap:
            logits = ops.activate(logits, "tanh", self.config.logit_softcap)
        if self.config.logit_scale != 1:
            logits = ops.scale(logits, self.config.logit_scale)
        return numbered("hidden_states", states) | {"last_hidden_state": last, "logits": logits}


class TextEncoder(TextTransformer):
    """The compiler drops the inputs that a family does not use."""

    takes_embeddings = False

    @property
    def gives_attentions(self) -> bool:
        """They are as wide as the longest text, which is too wide with RoPE's limits."""
        return not self.config.ropes and "relative_bias" not in self

    def forward(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor,
        position_ids: Tensor,
        token_type_ids: Tensor,
        sequence_ids: Tensor,  # which text each row belongs to
        query_position: Tensor,  # the rows that a pooling or prediction head runs on
    ) -> Outputs:
        embeds = inputs_embeds if self.takes_embeddings else None
        x = self.embed(input_ids, embeds, position_ids, token_type_ids)
        outputs = self.encode(x, position_ids, sequence_ids)
        return outputs | self.run_head(outputs["last_hidden_state"], query_position, sequence_ids)

    def encode(
        self, x: Tensor, positions: Tensor, sequences: Tensor, cross: CrossAttention | None = None
    ) -> Outputs:
        config = self.config
        max_keys = config.max_positions if self.gives_attentions else None
        bias = self["relative_bias"]() if "relative_bias" in self else None
        attention = EncoderAttention(
            config.layer, max_keys, sequences, config.causal, config.centered_windows, bias
        )

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
            return attention(q, k, v, layer.config.window)

        states = self.run_layers(x, positions, attend, cross)
        outputs = numbered("hidden_states", states) | numbered("attentions", attention.weights)
        return outputs | {"last_hidden_state": states[-1]}

    def run_head(self, hidden: Tensor, query_position: Tensor, sequences: Tensor) -> Outputs:
        """A family overrides this to make more outputs from the last hidden state."""
        return {}
