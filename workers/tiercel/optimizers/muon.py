"""Muon (Jordan et al., 2024), scaled so that AdamW's learning rate serves it too (Liu et al., arXiv 2502.16982)."""

from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.matmul import linear, linear_into, linear_onto
from tiercel.kinds.muon import MuonOptions
from tiercel.optimizers.adamw import AdamW
from tiercel.optimizers.updater import OptimizerShard, Updater, UpdaterContext
from tiercel.optimizers.whole import WholeTensorUpdater
from tiercel.spec.optimizer import OptimizerSpec

ROLES = {"projection"}  # of the parameters that Muon updates; AdamW takes the rest
_A, _B, _C = 3.4445, -4.7750, 2.0315  # the coefficients of the quintic Newton-Schulz iteration
_MIN_NORM = 1e-7
_GRAM_STEPS = 3  # on one Gram matrix; with all five, the rounding error is about fifty times larger
_ADAMW_RMS = 0.2  # the typical root mean square of AdamW's update


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Take Newton-Schulz steps on a wide matrix. Each multiplies it by a polynomial of its Gram matrix."""
    gram = x.new_empty(len(x), len(x))
    for _ in range(steps):
        linear_into(gram, x, x)
        x = linear_onto(x, linear_onto(gram, gram, gram, beta=_B, alpha=_C), x.T, beta=_A)
    return x


def gram_newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Take the same steps on the small Gram matrix, and multiply the wide matrix only by their product.

    That squares the condition number, so it needs fp32, and starts afresh every few steps.
    """

    def polynomial(gram: Tensor) -> Tensor:
        factor = linear_onto(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal().add_(_A)
        return factor

    for done in range(0, steps, _GRAM_STEPS):
        gram = linear(x, x)
        product = factor = polynomial(gram)
        for _ in range(min(_GRAM_STEPS, steps - done) - 1):
            gram = linear(linear(factor, gram.T), factor)
            factor = polynomial(gram)
            product = linear(factor, product.T)
        x = linear(product, x.T)
    return x


def orthogonalize(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of a matrix close to 1, by Newton-Schulz iteration."""
    is_tall = x.shape[0] > x.shape[1]
    norm = x.square().sum().sqrt()  # on a CPU, torch's norm loses digits on long tensors
    x = ((x.T if is_tall else x) / norm.clamp(min=_MIN_NORM)).to(dtype)
    is_far_from_square = 2 * x.shape[1] > 3 * x.shape[0]  # where the Gram matrix takes fewer multiplications
    x = (gram_newton_schulz if is_far_from_square and dtype == torch.float32 else newton_schulz)(x, steps)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """Applies orthogonalized Nesterov momentum to the last two dimensions of each weight, with no weight decay."""

    def __init__(self, params: Any, lr: float, momentum: float, steps: int, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "steps": steps})
        self._dtype = dtype
        for group in self.param_groups:
            self.state.update({weight: {"momentum": torch.zeros_like(weight)} for weight in group["params"]})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight]["momentum"]
                sides = weight.shape[-2:]
                torch.add(weight.grad, momentum, alpha=group["momentum"], out=momentum)
                nesterov = weight.grad.add(momentum, alpha=group["momentum"]).view(-1, *sides)
                lr = group["lr"] * _ADAMW_RMS * max(sides) ** 0.5
                for matrix, direction in zip(weight.view(-1, *sides), nesterov, strict=True):
                    matrix.sub_(orthogonalize(direction, group["steps"], self._dtype), alpha=lr)


def updaters(spec: OptimizerSpec, shards: list[OptimizerShard], context: UpdaterContext) -> list[Updater]:
    """Update the projection matrices with Muon, and the other parameters with AdamW.

    Newton-Schulz runs in bf16 where the model's own matmuls are in half precision on tensor cores.
    """
    dtype = torch.bfloat16 if context.is_mixed and context.device.type != "cpu" else torch.float32
    options = MuonOptions.parse(spec.options)

    def build(weight: Tensor) -> Muon:
        return Muon([weight], spec.lr, options.momentum, options.steps, dtype)

    matrices = [shard for shard in shards if shard.traits.role in ROLES]
    return [
        WholeTensorUpdater(spec, matrices, context, build, by_matrix=True),
        AdamW(spec, [shard for shard in shards if shard.traits.role not in ROLES]),
    ]
