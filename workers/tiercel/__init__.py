"""Pre-training of Griffin language models. Names load on first use, so importing this needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tiercel.megatron.noise import silence_noise

if TYPE_CHECKING:
    from tiercel.data.sampler import MegatronDataSampler
    from tiercel.model.loading import load
    from tiercel.spec.job import JobSpec
    from tiercel.training.module import MegatronGriffinModel
    from tiercel.training.precision import MegatronMixedPrecision
    from tiercel.training.strategy import MegatronStrategy
    from tiercel.training.token_drop import MegatronTokenDropCallback

__all__ = [
    "JobSpec",
    "MegatronDataSampler",
    "MegatronGriffinModel",
    "MegatronMixedPrecision",
    "MegatronStrategy",
    "MegatronTokenDropCallback",
    "load",
]

_HOMES = {
    "JobSpec": "spec.job",
    "MegatronDataSampler": "data.sampler",
    "MegatronGriffinModel": "training.module",
    "MegatronMixedPrecision": "training.precision",
    "MegatronStrategy": "training.strategy",
    "MegatronTokenDropCallback": "training.token_drop",
    "load": "model.loading",
}

silence_noise()  # here, because megatron-core warns as soon as any module imports it


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiercel' has no attribute {name!r}")
    return getattr(import_module(f"tiercel.{_HOMES[name]}"), name)
