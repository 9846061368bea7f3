"""Gated DeltaNet: the recurrent block that Qwen3.5 has in place of most of its attention."""

from torch import Tensor, nn

from rbln_cli.artifact.manifest import Cache
from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.layers import Linear, RMSNorm, SensitiveLinear, parameter
from rbln_cli.units import round_up

STATE_STRIPE = 32  # a head's state is padded to a multiple of this many value columns


def _qkv_width(config: LayerConfig) -> int:
    assert config.delta_net
    return (
        2 * config.delta_net.key_heads * config.delta_net.key_dim + config.heads * config.head_dim
    )


def states(config: LayerConfig) -> list[Cache]:
    """The convolution's latest inputs, and then the heads' matrices."""
    assert config.delta_net
    matrix = config.delta_net.key_dim * round_up(config.head_dim, STATE_STRIPE)
    return [
        Cache(kind="state", heads=config.delta_net.taps - 1, head_dim=_qkv_width(config)),
        Cache(kind="state", heads=config.heads, head_dim=matrix),
    ]


class DeltaNet(nn.Module):
    """Gives the heads' outputs, as attention would. `cache` is the first of its two `states`."""

    def __init__(self, config: LayerConfig, cache: int) -> None:
        super().__init__()
        assert config.delta_net
        self.shape, self.activation, self.cache = config.delta_net, config.activation, cache
        hidden, heads = config.hidden_size, config.heads
        self.in_proj_qkv = Linear(hidden, _qkv_width(config), bias=False)
        self.in_proj_z = Linear(hidden, heads * config.head_dim, bias=False)
        # These two are small, and an error in a decay compounds from token to token.
        self.in_proj_a = SensitiveLinear(hidden, heads, bias=False)
        self.in_proj_b = SensitiveLinear(hidden, heads, bias=False)
        self.conv1d = nn.Module()
        self.conv1d.weight = parameter(_qkv_width(config), 1, self.shape.taps)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.norm = RMSNorm(config.head_dim, config.norm_eps, offset=0.0)

    def forward(self, x: Tensor) -> Tensor:
        taps: Tensor = self.conv1d.weight  # type: ignore[assignment]
        qkv = ops.causal_convolution(self.in_proj_qkv(x), taps, self.activation, self.cache)
        heads = ops.gated_delta(
            qkv,
            self.in_proj_a(x),
            self.in_proj_b(x),
            self.A_log,
            self.dt_bias,
            self.shape.key_heads,
            self.shape.key_dim,
            self.cache + 1,
        )
        return ops.multiply(self.norm(heads), ops.activate(self.in_proj_z(x), "silu"))
