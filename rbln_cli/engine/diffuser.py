"""Runs a pipeline's modules over an executor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbln_cli.artifact.manifest import Diffusion
from rbln_cli.artifact.tensors import Array
from rbln_cli.engine.executor import Executor, run_to_end
from rbln_cli.engine.job import Floats, Outputs
from rbln_cli.engine.protocols import Condition

MAX_PERIOD = 10_000


class GraphDiffuser:
    def __init__(self, executor: Executor, diffusion: Diffusion) -> None:
        self.executor, self._diffusion = executor, diffusion

    def describe(self) -> dict[str, Any]:
        return self.executor.describe()

    def measure_bandwidth(self) -> float | None:
        return None  # a step is bound by arithmetic, not by memory

    def encode_prompt(self, role: str, token_ids: Sequence[int]) -> Condition:
        encoder, ids = self._diffusion.text_encoders[role], np.array(token_ids, np.int32)[:, None]
        inputs: dict[str, Array] = {
            "input_ids": ids,
            "position_ids": np.arange(len(ids), dtype=np.int32)[:, None],
            "sequence_ids": np.zeros_like(ids),
        }
        if encoder.pooled_size:
            is_end = ids if encoder.end_token_id is None else ids == encoder.end_token_id
            inputs["query_position"] = np.array([[is_end.argmax()]], np.int32)
        outputs = self._execute(role, inputs)
        return Condition(outputs["prompt_embeds"], outputs.get("text_embeds"))

    def predict(
        self,
        latents: Floats,
        timestep: float,
        guidance_scale: float,
        conditions: Sequence[Condition],
    ) -> list[Floats]:
        diffusion = self._diffusion
        inputs = {
            "sample": _as_rows(latents),
            "timestep_embeds": _cosines_and_sines([timestep], diffusion.timestep_size),
        }
        if diffusion.guidance_size:
            inputs["guidance_embeds"] = _guidance_embeds(guidance_scale, diffusion.guidance_size)
        predictions = []
        for states, pooled in conditions:
            inputs["encoder_hidden_states"] = states
            if diffusion.side_size and pooled is not None:
                sides = _cosines_and_sines(diffusion.time_ids, diffusion.side_size)
                inputs["added_embeds"] = np.concatenate([pooled, sides], axis=1)
            predictions.append(self._execute("unet", inputs)["sample"].T.reshape(latents.shape))
        return predictions

    def decode(self, latents: Floats) -> Floats:
        pixels = self._execute("vae", {"z": _as_rows(latents)})["sample"]
        return pixels.reshape(*self._diffusion.image_size, -1)

    def _execute(self, role: str, inputs: dict[str, Array]) -> Outputs:
        return run_to_end(self.executor.execute(role, inputs, None))


def _as_rows(planes: Floats) -> Floats:
    return planes.reshape(len(planes), -1).T


def _angles(values: Sequence[float], count: int, divisor: int) -> Floats:
    exponents = np.arange(count, dtype=np.float32) * np.float32(-math.log(MAX_PERIOD)) / divisor
    return np.array(values, np.float32)[:, None] * np.exp(exponents)


def _cosines_and_sines(values: Sequence[float], size: int) -> Floats:
    """One row, with `size` numbers for each value."""
    angles = _angles(values, size // 2, size // 2)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).reshape(1, -1)


def _guidance_embeds(scale: float, size: int) -> Floats:
    angles = _angles([1000 * (scale - 1)], size // 2, size // 2 - 1)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
