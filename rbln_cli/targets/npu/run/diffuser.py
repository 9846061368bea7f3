"""Runs a pipeline's modules on an NPU. We call the graphs ourselves, as for the encoders."""

from collections.abc import Sequence

import numpy as np
import torch

from rbln_cli.artifact.manifest import Diffusion
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Condition
from rbln_cli.targets.npu.run.device import NpuDevice, VendorModel, call


class NpuDiffuser(NpuDevice):
    def __init__(self, loaded: dict[str, VendorModel], diffusion: Diffusion) -> None:
        self._loaded, self._diffusion = loaded, diffusion

    def encode_prompt(self, role: str, token_ids: Sequence[int]) -> Condition:
        """The graph gives two outputs of its class, and then every hidden state."""
        outputs = call(self._loaded[role].model[0], torch.tensor([token_ids]))
        states = outputs[-2] if self._diffusion.is_xl else outputs[0]
        is_pooled = self._diffusion.text_encoders[role].pooled_size
        return Condition(_floats(states[0]), _floats(outputs[0]) if is_pooled else None)

    def predict(
        self,
        latents: Floats,
        timestep: float,
        guidance_scale: float,
        conditions: Sequence[Condition],
    ) -> list[Floats]:
        """A graph of two rows repeats a lone condition, and a graph of one is called for each."""
        unet, predictions = self._loaded["unet"], list[Floats]()
        size, dtype = unet.rbln_config.batch_size, unet.rbln_config.dtype

        def stack(rows: Sequence[object]) -> torch.Tensor:
            return torch.tensor(np.array(rows)).to(dtype)

        for start in range(0, len(conditions), size):
            given = conditions[start : start + size]
            batch = [*given, *[given[-1]] * (size - len(given))]
            inputs = [stack([latents] * size), torch.tensor(timestep)]
            inputs.append(stack([condition.states for condition in batch]))
            if self._diffusion.is_xl:
                inputs.append(stack([condition.pooled for condition in batch])[:, 0])
                inputs.append(stack([self._diffusion.time_ids] * size))
            predictions += list(_floats(call(unet.model[0], *inputs))[: len(given)])
        return predictions

    def decode(self, latents: Floats) -> Floats:
        vae = self._loaded["vae"]
        z = torch.tensor(latents[None]).to(vae.rbln_config.dtype)
        return _floats(call(vae.model[-1], z))[0].transpose(1, 2, 0)


def _floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().numpy().copy()
