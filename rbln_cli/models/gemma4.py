"""Gemma 4. The small sizes give each layer an embedding of its own for every token, and their late
layers attend to the keys and values of earlier ones. One size adds experts beside its MLPs."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from rbln_cli.errors import RecipeError
from rbln_cli.models import Family, ops
from rbln_cli.models.config import ExpertsConfig, LayerConfig, TextConfig, without
from rbln_cli.models.decoders import LLAMA, QK_NORMS, SANDWICH_NORMS, llama
from rbln_cli.models.family import TorchModel, text_prefixes
from rbln_cli.models.gemma4_tower import PREFIXES, Gemma4Tower, UnifiedEmbedder
from rbln_cli.models.layers import Linear, RMSNorm, Sensitivity, Table, make_norm, parameter
from rbln_cli.models.rope import read_rope
from rbln_cli.models.text import Decoder
from rbln_cli.models.transformer import Attend, CrossAttention, Layer

LAYER = LLAMA | SANDWICH_NORMS | QK_NORMS | {"v_norm": "self_attn.v_norm", "scalar": "layer_scalar"}
PER_LAYER_INPUT = {
    "input_gate": "per_layer_input_gate",
    "input_projection": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
}
EXPERTS = {
    "router": "router.proj",
    "router_scale": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts": "experts",
    "experts_norm": "pre_feedforward_layernorm_2",
    "dense_update_norm": "post_feedforward_layernorm_1",
    "experts_update_norm": "post_feedforward_layernorm_2",
}
AUDIO = ("decoder.audio_tower.", "decoder.embed_audio.")


class Gemma4Layer(Layer):
    def __init__(self, config: LayerConfig, cache: int) -> None:
        hidden, width = config.hidden_size, config.layer_input_size
        norms = ("input_norm", "experts_norm", "dense_update_norm", "experts_update_norm")
        super().__init__(
            config,
            cache,
            Linear,
            scalar=partial(parameter, 1),
            input_gate=partial(Linear, hidden, width, bias=False),
            input_projection=partial(Linear, width, hidden, bias=False),
            router_scale=partial(parameter, hidden),
            expert_scales=partial(parameter, config.experts.count if config.experts else 0),
            **dict.fromkeys(norms, partial(make_norm, config)),
        )
        self.set_sensitivity(Sensitivity.MEDIUM, "input_gate", "input_projection")

    def forward(
        self,
        x: Tensor,
        attend: Attend,
        cross: CrossAttention | None = None,
        kept_rows: Tensor | None = None,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        x = super().forward(x, attend, cross, kept_rows)
        if layer_input is not None:
            if kept_rows is not None:
                layer_input = ops.select_rows(layer_input, kept_rows)
            gate = ops.activate(self["input_gate"](x), self.config.activation)
            update = self["input_projection"](ops.multiply(gate, layer_input))
            x = ops.add(x, self["input_norm"](update))
        return ops.multiply(x, ops.constant(self["scalar"]))

    def mlp_update(self, x: Tensor) -> Tensor:
        dense = self.feed_forward(self["mlp_norm"](x))
        if "experts" not in self:
            return dense
        routed = ops.rms_norm(x, self["router_scale"], self.config.norm_eps, 0.0)
        logits = ops.scale(self["router"](routed), self.config.hidden_size**-0.5)
        mixed = self["experts"](self["experts_norm"](x), logits, self["expert_scales"])
        return ops.add(self["dense_update_norm"](dense), self["experts_update_norm"](mixed))


class Gemma4Decoder(Decoder):
    layer_class = Gemma4Layer

    def __init__(self, config: Any, tied_head: bool) -> None:
        super().__init__(read_config(config), tied_head)
        self.width, self.pad_id = self.config.layer.layer_input_size, config.pad_token_id or 0
        if self.width:
            total = self.width * config.num_hidden_layers
            self.embed_tokens_per_layer = Table(config.vocab_size_per_layer_input, total)
            self.per_layer_model_projection = Linear(config.hidden_size, total, bias=False)
            self.per_layer_model_projection.sensitivity = Sensitivity.MEDIUM
            self.per_layer_projection_norm = RMSNorm(self.width, config.rms_norm_eps, 0.0)

    def layer_inputs(self, ids: Tensor, embeds: Tensor, x: Tensor) -> dict[int, Tensor]:
        """An image's tokens take the padding token's row of the table."""
        if not self.width:
            return {}
        projected = ops.scale(self.per_layer_model_projection(x), self.config.hidden_size**-0.5)
        rows = ops.lookup(ids, self.embed_tokens_per_layer.weight, self.width**0.5, self.pad_id)
        inputs = ops.scale(ops.add(rows, self.per_layer_projection_norm(projected)), 0.5**0.5)
        numbers = range(len(self.config.layers))
        return {n: ops.slice_columns(inputs, n * self.width, self.width) for n in numbers}


def read_config(config: Any) -> TextConfig:
    is_unified = config.model_type == "gemma4_unified_text"
    width = 0 if is_unified else config.hidden_size_per_layer_input or 0
    types = config.layer_types
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    if config.use_bidirectional_attention == "all" or set(types[:first_sharing]) != set(types):
        raise RecipeError(
            "this Gemma 4 model is an encoder or a drafter, and cannot chat by itself"
        )
    if width and config.vocab_size_per_layer_input < config.vocab_size:
        raise RecipeError("a vocab_size_per_layer_input below vocab_size is not supported")
    names, experts = LAYER | PER_LAYER_INPUT if width else LAYER, None
    if not is_unified and config.enable_moe_block:
        sizes = {"top_k": config.top_k_experts, "intermediate_size": config.moe_intermediate_size}
        names, experts = names | EXPERTS, ExpertsConfig(count=config.num_experts, **sizes)
    common: dict[str, Any] = {"attention_scale": 1.0, "layer_input_size": width, "experts": experts}
    text = llama(config.per_layer_config[len(types) - 1], names, **common)

    def changes(number: int, layer: LayerConfig) -> dict[str, Any]:
        own = config.per_layer_config[number]
        window = config.sliding_window if types[number] == "sliding_attention" else None
        fields = {"window": window, "head_dim": own.head_dim, "kv_heads": own.num_key_value_heads}
        fields["rope"] = read_rope(config, own.head_dim, window)
        # As in each class's forward: only the unified model's images look ahead in every layer.
        fields["causal_images"] = not (window or is_unified)
        if number >= first_sharing:
            fields["shares_kv_of"] = max(
                n for n in range(first_sharing) if types[n] == types[number]
            )
            fields["names"] = without(names, "k", "v", "k_norm", "v_norm")
            if config.use_double_wide_mlp:
                fields["intermediate_size"] = 2 * layer.intermediate_size
        elif config.attention_k_eq_v and not window:
            fields["names"] = without(names, "v")
        return fields

    return replace(
        text.with_layers(changes),
        embed_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        takes_embeddings=not width,
    )


def build(config: Any, family: Family) -> TorchModel:
    text = config.get_text_config()
    decoder = Gemma4Decoder(text, config.tie_word_embeddings)
    # Checkpoints keep the k and v of the layers that share, which transformers ignores too.
    sharing = [n for n, layer in enumerate(decoder.config.layers) if layer.shares_kv_of is not None]
    parts = ("k_proj", "v_proj", "k_norm", "v_norm")
    shared = [f"decoder.layers.{n}.self_attn.{part}." for n in sharing for part in parts]
    vision, submodules = None, {}
    if getattr(config, "vision_config", None):
        vision = UnifiedEmbedder(config) if "unified" in family.model_type else Gemma4Tower(config)
        submodules = {
            "decoder": ("language_model", type(text).__name__.replace("TextConfig", "ForCausalLM")),
            "vision": ("vision_tower", "Gemma4VisionModel"),
        }
    note = "The checkpoint's audio tensors are left out: this artifact takes no audio"
    return TorchModel(
        text_prefixes("decoder") | PREFIXES,
        decoder=decoder,
        vision=vision,
        submodules=submodules,
        left_out=[*AUDIO, *shared],
        notes=[note] if getattr(config, "audio_config", None) else [],
    )
