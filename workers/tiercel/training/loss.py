"""The loss of a micro-batch, from the model's last hidden states."""

from typing import NamedTuple

import torch
from torch import Tensor

from tiercel.kernels.accumulation import MainGrad
from tiercel.kernels.cross_entropy import accumulated_loss, summed_loss, token_losses
from tiercel.model.griffin import Griffin


class LossOutput(NamedTuple):
    """A micro-batch's loss. It is a sum, so that no way of cutting a global batch changes its mean."""

    sum: Tensor  # differentiable
    tokens: Tensor  # the number of labels that the loss mask keeps
    metrics: dict[str, Tensor]


class CrossEntropyLoss:
    """The language-model loss through the tied head. It never holds all of a micro-batch's logits."""

    def __init__(self, model: Griffin) -> None:
        self._model = model
        self.main_grad: MainGrad | None = None  # the head's, under fused gradient accumulation

    def __call__(self, hidden: Tensor, labels: Tensor, expected_grad: Tensor | None = None) -> LossOutput:
        """Compute the loss of hidden [time, batch, hidden] and labels [batch, time], which are negative where masked.

        `expected_grad` is the gradient that the sum will probably get. It only saves work.
        """
        inputs = self._model.head_inputs(hidden, labels)
        if self.main_grad and expected_grad is not None:
            total = accumulated_loss(*inputs, self.main_grad, expected_grad)
        else:
            total = summed_loss(*inputs)
        return LossOutput(total, (labels >= 0).sum(), {})

    @torch.no_grad()
    def by_token(self, hidden: Tensor, labels: Tensor) -> LossOutput:
        """Compute the same loss with no gradient, and with the metric `token_losses` [batch, time]."""
        losses = token_losses(*self._model.head_inputs(hidden, labels)).view(hidden.shape[:2])
        return LossOutput(losses.sum(), (labels >= 0).sum(), {"token_losses": losses.T})
