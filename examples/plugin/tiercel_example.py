"""A block and an optimizer for Tiercel. They import nothing of it."""

import torch
from torch import nn


class MinGRU(nn.Module):
    """h = (1 - z) * earlier h + z * candidate (Feng et al., arXiv 2410.01201), behind an output gate."""

    def __init__(self, hidden_size, expansion=1.0):
        super().__init__()
        width = int(hidden_size * expansion)
        self.update = nn.Linear(hidden_size, width)
        self.candidate = nn.Linear(hidden_size, width)
        self.gate = nn.Linear(hidden_size, width)
        self.output = nn.Linear(width, hidden_size)

    def forward(self, x, position_ids):
        """x: [batch, time, hidden]. position_ids: [batch, time], where 0 opens a document."""
        return self.generate(x, position_ids, {})

    def generate(self, x, position_ids, state):
        """Optional: goes on from the tokens of earlier calls, which it remembers in `state`."""
        z = self.update(x).float().sigmoid()
        decay = (1 - z) * (position_ids > 0)[..., None]
        h = z * self.candidate(x)

        # A parallel scan: each round doubles the stretch of time that h and decay stand for.
        for shift in (2**power for power in range((x.shape[1] - 1).bit_length())):
            h = h + decay * nn.functional.pad(h[:, :-shift], (0, 0, shift, 0))
            decay = decay * nn.functional.pad(decay[:, :-shift], (0, 0, shift, 0), value=1)

        if "h" in state:
            h = h + decay * state["h"]
        state["h"] = h[:, -1:]
        return self.output(h.to(x.dtype) * nn.functional.gelu(self.gate(x)))


class NovoGrad(torch.optim.Optimizer):
    """Adam with one second moment for a whole tensor (Ginsburg et al., arXiv 1905.11286)."""

    def __init__(self, params, lr, betas=(0.9, 0.95)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, square = self.state[weight], weight.grad.square().mean()
                if not state:
                    state.update(mean=torch.zeros_like(weight), square=square)
                state["square"].lerp_(square, 1 - group["betas"][1])
                state["mean"].lerp_(weight.grad / (state["square"].sqrt() + 1e-8), 1 - group["betas"][0])
                weight.sub_(state["mean"], alpha=group["lr"])
