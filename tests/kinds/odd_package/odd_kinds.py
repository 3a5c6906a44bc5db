"""Plug-ins as researchers write them, and broken ones."""

import os

import torch
from torch import nn

print("a plug-in may print")


class Awkward(nn.Module):
    """A scalar, a frozen, a tied and an unused parameter, buffers of each sort, and dropout."""

    def __init__(self, hidden_size, dropout=0.2, rank=3):
        super().__init__()
        self.first, self.second = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.frozen = nn.Parameter(torch.randn(hidden_size), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(rank, 5).T)
        self.register_buffer("order", torch.randperm(hidden_size))
        self.register_buffer("offset", torch.randn(()))
        self.register_buffer("unsaved", torch.randn(hidden_size), persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, position_ids):
        earlier = x.roll(1, 1) * (position_ids > 0)[..., None]
        mixed = self.first(x)[..., self.order] * self.frozen + self.second(earlier) * self.unsaved
        return self.gain * self.dropout(mixed.tanh()) + self.offset


class TooShort(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()

    def forward(self, x, position_ids):
        return x[:, 1:]


class Crashes(nn.Module):
    def __init__(self, hidden_size):
        os.abort()


class Hoarder(torch.optim.Optimizer):
    """It counts in its group, keeps nested and integer state, and draws noise."""

    def __init__(self, params, lr, noise=0.1):
        super().__init__(params, {"lr": lr, "noise": noise, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            state = self.state[weight]
            state["recent"] = [*state.get("recent", [])[-1:], (weight.grad.clone(), "a gradient")]
            state["bits"] = state.get("bits", torch.tensor([1])) * 3 % (2**31 - 1) * 40503
            mean = sum(gradient for gradient, _ in state["recent"])
            direction = mean / (mean.square().mean().sqrt() + 1e-8) + group["noise"] * torch.randn_like(weight)
            weight.sub_(direction, alpha=group["lr"] * (1 + state["bits"].item() % 3) / (2 + group["count"]))
