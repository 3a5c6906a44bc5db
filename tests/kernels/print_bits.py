"""A script that prints a digest of each CPU kernel's output and gradients."""

import hashlib
from functools import partial

import torch

from tiercel.kernels.convolution import convolution
from tiercel.kernels.cross_entropy import Head, token_losses
from tiercel.kernels.glu import glu
from tiercel.kernels.rglru import rglru

torch.manual_seed(0)
positions = torch.arange(32)[:, None].repeat(1, 2)
for width in (32, 100):
    activations = torch.randn(4, 32, 2, width)
    for kernel, inputs in (
        (partial(rglru, opens=positions == 0), [*activations, -torch.rand(width)]),
        (partial(convolution, positions=positions), [activations[0], torch.randn(width, 4), torch.randn(width)]),
        (glu, [*torch.randn(2, 64, width), torch.randn(64)]),
        (
            partial(token_losses, labels=torch.arange(64), head=Head(30.0, 257)),
            torch.randn(321, width).split([64, 257]),
        ),
    ):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = kernel(*leaves)
        found = (output.detach(), *torch.autograd.grad(output, leaves, torch.randn_like(output)))
        print(hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in found)).hexdigest())
