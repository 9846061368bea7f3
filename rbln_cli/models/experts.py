"""A mixture of experts: many gated MLPs, of which a router picks a few for each token."""

from torch import Tensor, nn

from rbln_cli.models import ops
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.layers import parameter


class Experts(nn.Module):
    """Checkpoints lay experts out in several ways, which checkpoint/experts.py brings to this."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        assert config.experts
        self.config, self.activation = config.experts, config.activation
        count, inner, hidden = self.config.count, self.config.intermediate_size, config.hidden_size
        self.gate, self.up = parameter(count, inner, hidden), parameter(count, inner, hidden)
        self.down = parameter(count, hidden, inner)
        has_bias = self.config.limit is not None
        self.gate_bias = parameter(count, inner) if has_bias else None
        self.up_bias = parameter(count, inner) if has_bias else None
        self.down_bias = parameter(count, hidden) if has_bias else None

    def forward(self, x: Tensor, logits: Tensor, scales: Tensor | None = None) -> Tensor:
        return ops.experts(
            x,
            logits,
            self.gate,
            self.up,
            self.down,
            self.config.top_k,
            self.config.normalize,
            self.activation,
            self.config.limit,
            self.gate_bias,
            self.up_bias,
            self.down_bias,
            scales,
        )
