"""The text transformer, in its two uses: a Decoder continues sequences from a KV cache, and a
TextEncoder takes whole texts, packed end to end with no padding."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import TextConfig
from rbln_cli.models.layers import Linear, MappedModule, Sensitivity, Table, make_norm, parameter
from rbln_cli.models.transformer import CrossAttention, EncoderAttention, Layer, Outputs, numbered


class TextTransformer(MappedModule):
    def __init__(self, config: TextConfig) -> None:
        embed_size, width = config.hidden_size, config.layer.hidden_size
        super().__init__(
            config.names,
            tokens=partial(Table, config.vocab_size, embed_size),
            project_in=partial(Linear, embed_size, width, bias=False),
            token_types=partial(Table, config.token_types, width),
            positions=partial(Table, config.max_positions + config.position_offset, width),
            embed_norm=partial(make_norm, config.layer),
            layers=lambda: nn.ModuleList(Layer(config.layer) for _ in config.windows),
            norm=partial(make_norm, config.layer),
            project_out=partial(Linear, width, embed_size, bias=False),
        )
        self.config = config
        for window, frequencies in config.frequencies.items():
            self.register_buffer(f"rope_{window or 'global'}", frequencies, persistent=False)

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
        attention: Callable[[Tensor, Tensor, Tensor, int | None], Tensor],
        cross: CrossAttention | None = None,
        kept_rows: Tensor | None = None,
    ) -> list[Tensor]:
        """Returns each layer's input, and then the last hidden state of `kept_rows`, or of all."""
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
            # After the last attention no row affects another, so the rest can be dropped there.
            has_last_attention = layer is self["layers"][-1] and not cross
            x = layer(x, partial(attend, window), cross, kept_rows if has_last_attention else None)
        if cross and kept_rows is not None:
            x = ops.select_rows(x, kept_rows)
        return [*states, self.maybe_apply("project_out", self.maybe_apply("norm", x))]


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
        query_position: Tensor,
        cross: CrossAttention | None = None,
    ) -> Outputs:
        """The outputs have only the rows that `query_position` lists."""
        layer = self.config.layer

        def attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
            return ops.paged_attention(
                q,
                k,
                v,
                positions,
                ends,
                layer.head_dim,
                layer.attention_scale,
                window,
                layer.softcap,
            )

        *earlier, last = self.run_layers(x, positions, attention, cross, query_position)
        head = self.lm_head or self["tokens"]
        logits = ops.linear(last, head.weight, self.final_logits_bias)
        if self.config.logit_softcap:
            logits = ops.activate(logits, "tanh", self.config.logit_softcap)
        states = [ops.select_rows(state, query_position) for state in earlier]
        return numbered("hidden_states", states) | {"last_hidden_state": last, "logits": logits}


class TextEncoder(TextTransformer):
    """The compiler drops the inputs that a family does not use."""

    takes_embeddings = False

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
        return outputs | self.head(outputs["last_hidden_state"], query_position)

    def encode(
        self, x: Tensor, positions: Tensor, sequences: Tensor, cross: CrossAttention | None = None
    ) -> Outputs:
        # Attention weights are as wide as the longest text, which is too wide with RoPE's limits.
        max_keys = None if self.config.frequencies else self.config.max_positions
        attention = EncoderAttention(self.config.layer, max_keys, sequences, self.config.causal)
        states = self.run_layers(x, positions, attention, cross)
        outputs = numbered("hidden_states", states) | numbered("attentions", attention.weights)
        return outputs | {"last_hidden_state": states[-1]}

    def head(self, hidden: Tensor, query_position: Tensor) -> Outputs:
        """A family overrides this to make more outputs from the last hidden state."""
        return {}
