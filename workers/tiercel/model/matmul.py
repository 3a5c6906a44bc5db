"""How a linear layer multiplies. The precision plugin swaps this for an FP8 one; the weights stay in the layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiercel.kernels.accumulation import MainGrad, accumulating, sharing_input
from tiercel.kernels.matmul import grouped_linear, linear

Operands = tuple["LinearMatmul", Tensor, Tensor | None]  # with a weight and a bias


class LinearMatmul(nn.Module):
    sink: MainGrad | None = None

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, rows: list[int] | None = None) -> Tensor:
        """With `rows`, the weight has a matrix for each run of so many rows."""
        weight = weight.detach() if self.sink else weight
        return self._tapped(grouped_linear(x, weight, rows) if rows else linear(x, weight, bias), x, rows)

    def _tapped(self, output: Tensor, x: Tensor, rows: list[int] | None = None) -> Tensor:
        return accumulating(output, x, self.sink, rows) if self.sink and self.training else output

    def several(self, x: Tensor, layers: Sequence[Operands], rows: list[int] | None, *, join: bool) -> list[Tensor]:
        """Of layers that read one input; this is the first one's product.

        `join` makes them one, and needs no bias. It copies the weights and the outputs' gradients, so it pays only
        for thin layers.
        """
        if join:
            joined = torch.cat([weight.detach() if product.sink else weight for product, weight, _ in layers])
            outputs = linear(x, joined).split([len(weight) for _, weight, _ in layers], dim=-1)
            return [product._tapped(output, x) for (product, _, _), output in zip(layers, outputs, strict=True)]
        if self.training and all(product.sink for product, _, _ in layers):
            apart = [product(x.detach(), weight, bias, rows) for product, weight, bias in layers]
            return sharing_input(apart, x, [weight for _, weight, _ in layers], rows)
        return [product(x, weight, bias, rows) for product, weight, bias in layers]

    def accumulate_into(self, sink: MainGrad) -> None:
        self.sink = sink

    def begin_step(self, weight: Tensor) -> None:
        """The weight stays as it is until `end_step`."""

    def end_step(self) -> None:
        pass
