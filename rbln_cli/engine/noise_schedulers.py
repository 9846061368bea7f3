"""diffusers' schedulers, which decide how each step's prediction changes a latent image."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
import torch

from rbln_cli.errors import RequestError, suggest

Scheduler = Any  # diffusers' classes have no common type for what we call
# Those that take a Stable Diffusion UNet's predictions.
NAMES = tuple(
    f"{name}Scheduler"
    for name in """
    DDIM DDPM PNDM LMSDiscrete EulerDiscrete EulerAncestralDiscrete HeunDiscrete KDPM2Discrete
    KDPM2AncestralDiscrete DPMSolverMultistep DPMSolverSinglestep DEISMultistep UniPCMultistep
    SASolver LCM TCD EDMEuler EDMDPMSolverMultistep
    """.split()  # noqa: SIM905
)
# A scheduler makes tables as long as these say. Real ones are at most 1,000.
_SIZES = (
    *("num_train_timesteps", "original_inference_steps"),
    *("solver_order", "predictor_order", "corrector_order"),
)
MAX_SIZE = 100_000


@contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    """A scheduler finds some bad settings, and some bad numbers of steps, only as it runs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (
        *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError),
        *(RuntimeError, TypeError, UnboundLocalError, ValueError),
    ) as error:
        raise RequestError(
            f"diffusers' {name} fails: {str(error).strip():.300}; change the steps, or the "
            "recipe's scheduler or scheduler_config"
        ) from None


def _find(name: object) -> Any:
    if name not in NAMES:
        raise RequestError(
            f"the scheduler {name!s:.60} is not supported; for the recipe's scheduler, "
            f"{suggest(str(name), NAMES)}"
        )
    return getattr(diffusers, str(name))


def _keys(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def _make(kind: Any, config: Mapping[str, Any], options: Mapping[str, Any]) -> Scheduler:
    with explaining_errors(kind.__name__):
        for key in _SIZES:
            size = options.get(key, config.get(key))
            if isinstance(size, int | float) and size > MAX_SIZE:
                raise ValueError(f"its {key} is past our limit of {MAX_SIZE:,}")
        return kind.from_config(dict(config), **options)


def build(config: Mapping[str, Any]) -> Scheduler:
    """Like diffusers, it ignores the keys that only other schedulers have."""
    return _make(_find(config.get("_class_name")), config, {})


def can_build(config: Mapping[str, Any]) -> bool:
    try:
        build(config)
    except RequestError:
        return False
    return True


def correct_old_config(scheduler: Scheduler) -> None:
    """StableDiffusionPipeline does this to whatever scheduler it is given."""
    for key, value in (("steps_offset", 1), ("clip_sample", False)):
        if key in scheduler.config:
            scheduler.register_to_config(**{key: value})


def derive(config: Mapping[str, Any], name: str, options: Mapping[str, Any]) -> Scheduler:
    """Another scheduler for the same model, made as diffusers' users make one."""
    kind = _find(name)
    for key in options:
        if key not in _keys(kind):
            raise RequestError(f"{name} has no setting '{key}'; {suggest(key, _keys(kind))}")
    return _make(kind, config, options)


def config_of(scheduler: Scheduler) -> dict[str, Any]:
    """With every default written out, so that a later diffusers does not change it."""
    kind = type(scheduler)
    return {"_class_name": kind.__name__} | {key: scheduler.config[key] for key in _keys(kind)}


def start(config: Mapping[str, Any], steps: int) -> Scheduler:
    """A scheduler has state, so each image gets a new one."""
    scheduler = build(config)
    with explaining_errors(type(scheduler).__name__):
        scheduler.set_timesteps(steps)
    return scheduler


def try_a_step(config: Mapping[str, Any], steps: int) -> None:
    """Refuses the settings that only a step reads, such as prediction_type."""
    scheduler, zeros = start(config, steps), torch.zeros(1, 1, 1, 1)
    with explaining_errors(type(scheduler).__name__):
        timestep = scheduler.timesteps[0]
        scheduler.scale_model_input(zeros, timestep)
        if not scheduler.step(zeros, timestep, zeros).prev_sample.isfinite().all():
            raise ValueError("its first step gives NaN or infinity")
