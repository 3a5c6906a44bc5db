"""Muon (Jordan et al., 2024), scaled so that AdamW's rate serves it too (Liu et al., arXiv 2502.16982)."""

from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.matmul import linear_into, linear_onto
from tiercel.kinds.muon import MuonOptions
from tiercel.optimizers.adamw import AdamW
from tiercel.optimizers.pieces import OptimizerShard, Setting, Updater
from tiercel.optimizers.whole import WholeTensors
from tiercel.spec.optimizer import OptimizerSpec

ROLES = {"projection"}
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_ADAMWS_RMS = 0.2


def orthogonalize(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Newton and Schulz's iteration brings the singular values of a matrix close to 1."""
    is_tall = x.shape[0] > x.shape[1]
    norm = x.square().sum().sqrt()  # on a CPU, torch's norm loses digits on long tensors
    x = ((x.T if is_tall else x) / norm.clamp(min=_LEAST_NORM)).to(dtype).contiguous()
    gram = x.new_empty(len(x), len(x))
    for _ in range(steps):
        linear_into(gram, x, x)
        x = linear_onto(x, linear_onto(gram, gram, gram, beta=_B, alpha=_C), x.T, beta=_A)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    """The last two dimensions of a tensor are a matrix. It leaves weight decay to its caller."""

    def __init__(self, params: Any, lr: float, momentum: float, steps: int, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "steps": steps})
        self._dtype = dtype
        for group in self.param_groups:
            self.state.update({weight: {"momentum": torch.zeros_like(weight)} for weight in group["params"]})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum, sides = self.state[weight]["momentum"], weight.shape[-2:]
                torch.add(weight.grad, momentum, alpha=group["momentum"], out=momentum)
                ahead = weight.grad.add(momentum, alpha=group["momentum"]).view(-1, *sides)
                rate = group["lr"] * _ADAMWS_RMS * max(sides) ** 0.5
                for matrix, direction in zip(weight.view(-1, *sides), ahead, strict=True):
                    matrix.sub_(orthogonalize(direction, group["steps"], self._dtype), alpha=rate)


def updaters(spec: OptimizerSpec, pieces: list[OptimizerShard], setting: Setting) -> list[Updater]:
    """The iteration is in bf16 where the model's own products are in half precision on tensor cores."""
    dtype = torch.bfloat16 if setting.is_mixed and setting.device.type != "cpu" else torch.float32
    options = MuonOptions.parse(spec.options)

    def build(weight: Tensor) -> Muon:
        return Muon([weight], spec.lr, options.momentum, options.steps, dtype)

    matrices = [piece for piece in pieces if piece.traits.role in ROLES]
    return [
        WholeTensors(spec, matrices, setting, build, by_matrix=True),
        AdamW(spec, [piece for piece in pieces if piece.traits.role not in ROLES]),
    ]
