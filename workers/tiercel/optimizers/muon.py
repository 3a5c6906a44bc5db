"""Muon (Jordan et al., 2024), scaled so that AdamW's rate serves it too (Liu et al., arXiv 2502.16982)."""

from typing import Any

import torch
from torch import Tensor

from tiercel.kinds.muon import MuonOptions
from tiercel.optimizers.adamw import AdamW
from tiercel.optimizers.pieces import Piece, Setting, Updater
from tiercel.optimizers.whole import WholeTensors
from tiercel.spec.optimizer import OptimizerSpec

ROLES = {"projection"}
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7
_ADAMWS_RMS = 0.2


def orthogonalize(x: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Newton and Schulz's iteration brings the singular values of each of [matrices, rows, columns] close to 1."""
    is_tall = x.shape[1] > x.shape[2]
    norms = x.square().sum((1, 2), keepdim=True).sqrt()  # on a CPU, torch's norm loses digits on long tensors
    x = ((x.mT if is_tall else x) / norms.clamp(min=_LEAST_NORM)).to(dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if is_tall else x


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
                update = orthogonalize(ahead, group["steps"], self._dtype)
                weight.view(-1, *sides).add_(update, alpha=-group["lr"] * _ADAMWS_RMS * max(sides) ** 0.5)


def updaters(spec: OptimizerSpec, pieces: list[Piece], setting: Setting) -> list[Updater]:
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
