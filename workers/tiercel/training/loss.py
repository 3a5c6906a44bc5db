"""The loss of a micro-batch, from the model's last hidden states."""

from dataclasses import replace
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
    """The language-model loss, with the z-loss in its gradient. It never holds all of a micro-batch's logits."""

    def __init__(self, model: Griffin, *, wgrad_in_forward: bool = False) -> None:
        """With `wgrad_in_forward`, the forward pass adds the head's gradient to `main_grad`, fused or not."""
        self._model, self._wgrad_in_forward = model, wgrad_in_forward
        self.main_grad: MainGrad | None = None  # the head's, under fused gradient accumulation

    def __call__(self, hidden: Tensor, labels: Tensor, expected_grad: Tensor | None = None) -> LossOutput:
        """Compute the loss of hidden [time, batch, hidden] and labels [batch, time], which are negative where masked.

        `expected_grad` is the gradient that the sum will probably get. It only saves work.
        """
        flat_hidden, weight, flat_labels, head = self._model.head_inputs(hidden, labels)
        inputs = flat_hidden, weight, flat_labels, replace(head, z_loss_coeff=self._model.blueprint.model.z_loss_coeff)
        if expected_grad is None or not (self.main_grad or self._wgrad_in_forward):
            total = summed_loss(*inputs)
        elif self.main_grad:
            total = accumulated_loss(*inputs, self.main_grad, expected_grad)
        else:
            buffer = self._model.lm_head.weight.main_grad
            wgrad = torch.zeros_like(buffer, dtype=torch.float32)
            total = accumulated_loss(*inputs, MainGrad(wgrad, wgrad.new_zeros(())), expected_grad)
            buffer.add_(wgrad)
        return LossOutput(total, (labels >= 0).sum(), {})

    @torch.no_grad()
    def by_token(self, hidden: Tensor, labels: Tensor) -> LossOutput:
        """Compute the same loss with no gradient, and with the metric `token_losses` [batch, time]."""
        losses = token_losses(*self._model.head_inputs(hidden, labels)).view(hidden.shape[:2])
        return LossOutput(losses.sum(), (labels >= 0).sum(), {"token_losses": losses.T})
