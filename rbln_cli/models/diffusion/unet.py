"""The UNet, which predicts the noise in a latent image from its timestep and a prompt."""

from __future__ import annotations  # while torch.fx traces, `Tensor` is a wrapper, not the class

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.diffusion.blocks import Block, Resample, Resnet
from rbln_cli.models.diffusion.config import UNetConfig
from rbln_cli.models.feature_maps import Conv, GroupNorm, Map, SensitiveConv, Size
from rbln_cli.models.layers import Linear, SensitiveLinear
from rbln_cli.models.transformer import CrossAttention, EncoderAttention, Layer, Outputs

LAYER = {
    "attention_norm": "norm1",
    **{part: f"attn1.to_{part}" for part in "qkv"},
    "out": "attn1.to_out.0",
    "cross_norm": "norm2",
    **{f"cross_{part}": f"attn2.to_{part}" for part in "qkv"},
    "cross_out": "attn2.to_out.0",
    "mlp_norm": "norm3",
    "gate_up": "ff.net.0.proj",
    "down": "ff.net.2",
}


class GegluLayer(Layer):
    def feed_forward(self, x: Tensor) -> Tensor:
        """The gate is the second half of one tensor. As a linear of its own it can be fused."""
        inner = self.config.intermediate_size
        weight, bias = self["gate_up"].weight, self["gate_up"].bias
        up, gate = (
            ops.linear(x, ops.slice_rows(weight, start, inner), ops.slice_rows(bias, start, inner))
            for start in (0, inner)
        )
        return self["down"](ops.multiply(ops.activate(gate, self.config.activation), up))


class Transformer(nn.Module):
    """Transformer layers whose tokens are a map's pixels, and which attend to the prompt too."""

    def __init__(self, config: UNetConfig, level: int) -> None:
        super().__init__()
        width = config.block_out_channels[level]
        heads = config.by_level("attention_head_dim")[level]
        layer = LayerConfig(
            names=LAYER,
            hidden_size=width,
            intermediate_size=4 * width,
            heads=heads,
            kv_heads=heads,
            head_dim=width // heads,
            attention_scale=(width // heads) ** -0.5,
            activation="gelu",
            norm_eps=1e-5,
            no_bias=("q", "k", "v", "cross_q", "cross_k", "cross_v"),
            encoder_hidden_size=config.cross_attention_dim,
        )
        depth = config.by_level("transformer_layers_per_block")[level]
        self.attention = EncoderAttention(layer, upcast=config.upcast_attention or None)
        self.norm = GroupNorm(width, config.norm_num_groups, 1e-6)
        self.proj_in, self.proj_out = (
            Linear(width, width) if config.use_linear_projection else Conv(width, width, size=1)
            for _ in range(2)
        )
        self.transformer_blocks = nn.ModuleList(GegluLayer(layer) for _ in range(depth))

    def forward(self, x: Map, prompt: Tensor) -> Map:
        rows = ops.linear(self.norm(x).rows, self.proj_in.weight, self.proj_in.bias)
        for layer in self.transformer_blocks:
            rows = layer(rows, self.attention, CrossAttention(prompt, self.attention))
        return x.plus(Map(ops.linear(rows, self.proj_out.weight, self.proj_out.bias), x.size))


class TimeEmbedding(nn.Module):
    def __init__(self, inputs: int, outputs: int, guidance_size: int | None = None) -> None:
        super().__init__()
        self.cond_proj = SensitiveLinear(guidance_size, inputs, False) if guidance_size else None
        self.linear_1 = SensitiveLinear(inputs, outputs)
        self.linear_2 = SensitiveLinear(outputs, outputs)

    def forward(self, x: Tensor, guidance: Tensor | None = None) -> Tensor:
        if self.cond_proj:
            x = ops.add(x, self.cond_proj(guidance))
        return self.linear_2(ops.activate(self.linear_1(x), "silu"))


class UNet(nn.Module):
    def __init__(self, config: UNetConfig, size: Size) -> None:
        super().__init__()
        self.config, self.size = config, size
        first = config.block_out_channels[0]
        self.time_size = 4 * first
        self.time_embedding = TimeEmbedding(first, self.time_size, config.time_cond_proj_dim)
        added_size = config.addition_embed_type and config.projection_class_embeddings_input_dim
        self.add_embedding = TimeEmbedding(added_size, self.time_size) if added_size else None
        self.conv_in = SensitiveConv(config.in_channels, first)
        self.down_blocks, skip_widths = self._down_blocks()
        self.mid_block = self._mid_block() if config.mid_block_type else None
        self.up_blocks = self._up_blocks(skip_widths)
        self.conv_norm_out = GroupNorm(first, config.norm_num_groups, config.norm_eps, "silu")
        self.conv_out = SensitiveConv(first, config.out_channels)

    def _add_layer(self, block: Block, level: int, inputs: int, attends: bool) -> int:
        """Returns the width of its output."""
        config, width = self.config, self.config.block_out_channels[level]
        resnet = Resnet(inputs, width, config.norm_num_groups, config.norm_eps, self.time_size)
        block.resnets.append(resnet)
        if attends:
            block.attentions.append(Transformer(config, level))
        return width

    def _down_blocks(self) -> tuple[list[Block], list[int]]:
        """Also the width of each map that is kept for the way up."""
        blocks, widths = [], [self.config.block_out_channels[0]]
        for level, kind in enumerate(self.config.down_block_types):
            block = Block()
            for _ in range(self.config.by_level("layers_per_block")[level]):
                widths.append(self._add_layer(block, level, widths[-1], "Attn" in kind))
            if level < len(self.config.down_block_types) - 1:
                block.downsamplers.append(Resample(widths[-1], stride=2))
                widths.append(widths[-1])
            blocks.append(block)
        return nn.ModuleList(blocks), widths  # type: ignore[return-value]

    def _mid_block(self) -> Block:
        block = Block()
        for attends in (True, False):
            self._add_layer(block, -1, self.config.block_out_channels[-1], attends)
        return block

    def _up_blocks(self, skip_widths: list[int]) -> list[Block]:
        blocks, width = [], skip_widths[-1]
        for index, kind in enumerate(self.config.up_block_types):
            level = len(self.config.up_block_types) - 1 - index
            block = Block()
            for _ in range(self.config.by_level("layers_per_block")[level] + 1):
                width = self._add_layer(block, level, width + skip_widths.pop(), "Attn" in kind)
            if level > 0:
                block.upsamplers.append(Resample(width))
            blocks.append(block)
        return nn.ModuleList(blocks)  # type: ignore[return-value]

    def forward(
        self,
        sample: Tensor,
        timestep_embeds: Tensor,
        encoder_hidden_states: Tensor,
        guidance_embeds: Tensor | None = None,
        added_embeds: Tensor | None = None,
    ) -> Outputs:
        time, prompt = self.time_embedding(timestep_embeds, guidance_embeds), encoder_hidden_states
        if self.add_embedding:
            time = ops.add(time, self.add_embedding(added_embeds))
        time = ops.activate(time, "silu")
        x = self.conv_in(Map(sample, self.size))
        skips = [x]
        for block in self.down_blocks:
            for index in range(len(block.resnets)):
                x = block.layer(index, x, time, prompt)
                skips.append(x)
            for downsample in block.downsamplers:
                x = downsample(x)
                skips.append(x)
        if self.mid_block:
            x = self.mid_block(x, time, prompt)
        for block in self.up_blocks:
            for index in range(len(block.resnets)):
                joined = Map(ops.concat(x.rows, skips.pop().rows, 1), x.size)
                x = block.layer(index, joined, time, prompt)
            for upsample in block.upsamplers:
                x = upsample(x, skips[-1].size)
        return {"sample": self.conv_out(self.conv_norm_out(x)).rows}
