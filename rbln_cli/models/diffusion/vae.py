"""The VAE's decoder, which turns a latent image into pixels from -1 to 1."""

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.diffusion.blocks import Block, Resample, Resnet
from rbln_cli.models.diffusion.config import VaeConfig
from rbln_cli.models.feature_maps import GroupNorm, Map, SensitiveConv, Size
from rbln_cli.models.layers import Linear
from rbln_cli.models.transformer import Outputs

EPS = 1e-6


class Attention(nn.Module):
    """One head, over all of a map's pixels."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.width = width
        self.group_norm = GroupNorm(width, groups, EPS)
        self.to_q, self.to_k, self.to_v = (Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(Linear(width, width))

    def forward(self, x: Map, prompt: None) -> Map:
        rows = self.group_norm(x).rows
        q, k, v = self.to_q(rows), self.to_k(rows), self.to_v(rows)
        heads = ops.attention(q, k, v, self.width, self.width**-0.5)
        return x.plus(Map(self.to_out(heads), x.size))


class VaeDecoder(nn.Module):
    def __init__(self, config: VaeConfig, size: Size) -> None:
        super().__init__()
        self.size = size
        latent, groups = config.latent_channels, config.norm_num_groups
        width = config.block_out_channels[-1]
        self.post_quant_conv = None
        if config.use_post_quant_conv:
            self.post_quant_conv = SensitiveConv(latent, latent, size=1)
        self.conv_in = SensitiveConv(latent, width)
        self.mid_block = Block()
        self.mid_block.resnets.extend(Resnet(width, width, groups, EPS) for _ in range(2))
        if config.mid_block_add_attention:
            self.mid_block.attentions.append(Attention(width, groups))
        self.up_blocks = nn.ModuleList()
        for level, outputs in reversed(list(enumerate(config.block_out_channels))):
            block = Block()
            for _ in range(config.layers_per_block + 1):
                block.resnets.append(Resnet(width, outputs, groups, EPS))
                width = outputs
            if level > 0:
                block.upsamplers.append(Resample(width))
            self.up_blocks.append(block)
        self.conv_norm_out = GroupNorm(width, groups, EPS, "silu")
        self.conv_out = SensitiveConv(width, 3)

    def forward(self, z: Tensor) -> Outputs:
        x = Map(z, self.size)
        if self.post_quant_conv:
            x = self.post_quant_conv(x)
        x = self.mid_block(self.conv_in(x))
        for block in self.up_blocks:
            x = block(x)
            for upsample in block.get_submodule("upsamplers").children():
                x = upsample(x, (2 * x.size[0], 2 * x.size[1]))
        return {"sample": self.conv_out(self.conv_norm_out(x)).rows}
