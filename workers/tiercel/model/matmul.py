"""How a linear layer multiplies. The precision plugin swaps this for an FP8 one; the weights stay in the layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiercel.kernels.accumulation import MainGrad, with_dgrad_accumulation, with_wgrad_accumulation
from tiercel.kernels.matmul import grouped_linear, linear

Operands = tuple["LinearMatmul", Tensor, Tensor | None]  # a layer's matmul, weight and bias


class LinearMatmul(nn.Module):
    """The matmul of a linear layer, which can add the weight's gradient straight to its `main_grad`."""

    main_grad: MainGrad | None = None  # set where gradient accumulation is fused
    is_fp8 = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, rows: list[int] | None = None) -> Tensor:
        """Compute `x @ weight.T + bias`. With `rows`, the weight has a matrix for each group of so many rows."""
        weight = weight.detach() if self.main_grad else weight
        output = grouped_linear(x, weight, rows) if rows else linear(x, weight, bias)
        return self._with_main_grad(output, x, rows)

    def _with_main_grad(self, output: Tensor, x: Tensor, rows: list[int] | None = None) -> Tensor:
        return with_wgrad_accumulation(output, x, self.main_grad, rows) if self.main_grad and self.training else output

    def forward_fused(
        self, x: Tensor, layers: Sequence[Operands], rows: list[int] | None, *, join: bool
    ) -> list[Tensor]:
        """Compute the outputs of layers that read one input. It is called on the first layer's matmul.

        `join` fuses them into one matmul, and is only for layers without a bias. It copies the weights and the outputs'
        gradients, so it pays only for thin layers.
        """
        if join:
            joined = torch.cat([weight.detach() if matmul.main_grad else weight for matmul, weight, _ in layers])
            outputs = linear(x, joined).split([len(weight) for _, weight, _ in layers], dim=-1)
            return [matmul._with_main_grad(output, x) for (matmul, _, _), output in zip(layers, outputs, strict=True)]
        if self.training and all(matmul.main_grad for matmul, _, _ in layers):
            outputs = [matmul(x.detach(), weight, bias, rows) for matmul, weight, bias in layers]
            return with_dgrad_accumulation(outputs, x, [weight for _, weight, _ in layers], rows)
        return [matmul(x, weight, bias, rows) for matmul, weight, bias in layers]

    def accumulate_into(self, main_grad: MainGrad) -> None:
        """Turn on gradient accumulation fusion: backward passes add the weight's gradient to `main_grad`."""
        self.main_grad = main_grad

    def begin_step(self, weight: Tensor) -> None:
        """Let a subclass cache a cast of the weight, which does not change until `end_step`."""

    def end_step(self) -> None:
        """Stop using what `begin_step` has cached."""
