"""Pre-training of Griffin language models. Names load on first use, so importing this needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tiercel.adapters.megatron_import import guard_megatron_from_engine, silence_noise

if TYPE_CHECKING:
    from tiercel.data.sampler import MegatronDataSampler
    from tiercel.model.loading import load
    from tiercel.precision.fabric import FabricMegatronMixedPrecision, to_fabric
    from tiercel.precision.plugin import MegatronMixedPrecision
    from tiercel.resolving.public import JobSpec
    from tiercel.training.lightning.public_module import MegatronGriffinModel
    from tiercel.training.lightning.public_strategy import MegatronStrategy
    from tiercel.training.lightning.token_drop import MegatronTokenDropCallback

__all__ = [
    "FabricMegatronMixedPrecision",
    "JobSpec",
    "MegatronDataSampler",
    "MegatronGriffinModel",
    "MegatronMixedPrecision",
    "MegatronStrategy",
    "MegatronTokenDropCallback",
    "load",
    "to_fabric",
]

_HOMES = {
    "FabricMegatronMixedPrecision": "precision.fabric",
    "JobSpec": "resolving.public",
    "MegatronDataSampler": "data.sampler",
    "MegatronGriffinModel": "training.lightning.public_module",
    "MegatronMixedPrecision": "precision.plugin",
    "MegatronStrategy": "training.lightning.public_strategy",
    "MegatronTokenDropCallback": "training.lightning.token_drop",
    "load": "model.loading",
    "to_fabric": "precision.fabric",
}

# Here, because both must come before any module imports megatron-core.
silence_noise()
guard_megatron_from_engine()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiercel' has no attribute {name!r}")
    return getattr(import_module(f"tiercel.{_HOMES[name]}"), name)
