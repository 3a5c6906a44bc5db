"""torch.compile, a layer at a time: equal layers share one build, and gradients still arrive layer by layer."""

from typing import Any

import numpy as np
import torch
from torch import nn

from tiercel.model.griffin import Griffin
from tiercel.model.moe import MoE

# Choosing among reductions by timing them would let a resumed run round differently.
_INDUCTOR: dict[str, Any] = {"options": {"deterministic": True}}
_MOST_VARIANTS = 64  # of one function; the kinds of layer all share `Layer.forward`


def _compile(module: nn.Module, method: str = "forward", *, dynamic: bool = False) -> None:
    """For training only, so validation builds nothing and gives the loss of the exported model."""
    plain = getattr(module, method)
    compiled = torch.compile(plain, dynamic=dynamic, **_INDUCTOR)
    setattr(module, method, lambda *inputs: (compiled if module.training else plain)(*inputs))


def _import_all_of_numpy() -> None:
    """Load the submodules that NumPy would otherwise add to its namespace on first use.

    Dynamo iterates over that namespace as it first traces, and fails if another thread adds to it meanwhile, as the
    hasher's does by importing Numba.
    """
    for name in np.__all__:
        getattr(np, name)


def compile_layers(griffin: Griffin) -> None:
    """What is left out has shapes that follow the routing, or is an installed block. Transformer Engine's products
    break the graph, so that what lies between them is compiled."""
    _import_all_of_numpy()
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    for layer in griffin.own_layers().values():
        is_traceable = getattr(layer.mixer, "is_traceable", True)
        if isinstance(layer.mlp, MoE):
            _compile(*(layer, "mix") if is_traceable else (layer.mixer_norm, "forward"))
            _compile(layer.mlp_norm)
            _compile(layer.mlp.experts.activation, dynamic=not layer.mlp.moe.pads)
            if layer.mlp.shared_expert:
                _compile(layer.mlp.shared_expert)
        elif is_traceable:
            _compile(layer)
        else:
            _compile(layer.mixer_norm)
            _compile(layer, "feed_forward")
