"""Griffin (De et al., arXiv 2402.19427): residual layers that mix time by recurrence or local attention."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tiercel.kernels.cross_entropy import Head, capped_logits, summed_loss, token_losses
from tiercel.model.attention import AttentionBlock
from tiercel.model.layers import Blueprint, Embedding, RMSNorm
from tiercel.model.mlp import MLP
from tiercel.model.positions import Positions
from tiercel.model.recurrent import RecurrentBlock


def _run(function: Callable[..., Any], *args: Any, recompute: bool) -> Any:
    if recompute and torch.is_grad_enabled():
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    return function(*args)


class Layer(nn.Module):
    def __init__(self, blueprint: Blueprint, index: int) -> None:
        super().__init__()
        is_recurrent = blueprint.model.blocks[index] == "recurrent"
        self.recompute_mixer = is_recurrent and blueprint.model.activations_checkpoint_recurrent
        self.mixer_norm = RMSNorm(blueprint)
        self.mixer = RecurrentBlock(blueprint) if is_recurrent else AttentionBlock(blueprint)
        self.mlp_norm = RMSNorm(blueprint)
        self.mlp = MLP(blueprint)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        x = x + _run(self.mixer, self.mixer_norm(x), positions, recompute=self.recompute_mixer)
        return x + self.mlp(self.mlp_norm(x))


class Griffin(nn.Module):
    """One rank's part of the model, with its weights not yet initialised."""

    # Megatron's schedules read these, `config` and `set_input_tensor`.
    model_type = ModelType.encoder_or_decoder

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.config = blueprint, blueprint.config
        model = blueprint.model
        self.embedding = Embedding(blueprint)
        self.layers = nn.ModuleList(Layer(blueprint, index) for index in range(model.num_layers))
        self.final_norm = RMSNorm(blueprint)
        # RecurrentGemma rounds the scale to bfloat16 even when it computes in fp32.
        root = torch.tensor(model.hidden_size**0.5, dtype=torch.bfloat16, device="cpu").item()
        self.embedding_scale = root if model.scale_embeddings else 1.0

    def set_input_tensor(self, _: list[Tensor | None]) -> None:
        """Only a later pipeline stage has an input tensor."""

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        summed: bool = False,
    ) -> Tensor:
        """Logits [batch, time, vocabulary]; with `labels`, the losses [batch, time] or their sum."""
        if input_ids.ndim != 2 or not input_ids.numel():
            raise ValueError(f"input_ids must be [batch, time] and not empty; got {list(input_ids.shape)}")
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        model = self.blueprint.model

        x = self.embedding(input_ids) * self.embedding_scale
        positions = Positions(position_ids.expand_as(input_ids), model, x.dtype)
        for layer in self.layers:
            x = _run(layer, x, positions, recompute=model.recompute_granularity == "full")
        x = self.blueprint.enter_tensor_region(self.final_norm(x))
        return self._logits(x) if labels is None else self._loss(x, labels, summed)

    def _logits(self, x: Tensor) -> Tensor:
        model, group = self.blueprint.model, self.blueprint.groups.tensor
        logits = capped_logits(x.transpose(0, 1), self.embedding.weight, model.logits_soft_cap)
        if group.size() == 1:
            return logits
        return gather_from_tensor_model_parallel_region(logits, group)[..., : model.vocabulary]

    def _loss(self, x: Tensor, labels: Tensor, summed: bool) -> Tensor:
        model, group = self.blueprint.model, self.blueprint.groups.tensor
        first_token = self.embedding.vocab_start_index
        head = Head(model.logits_soft_cap, model.vocabulary, first_token, group if group.size() > 1 else None)
        inputs = (x.flatten(0, 1), self.embedding.real_rows, labels.T.flatten(), head)
        return summed_loss(*inputs) if summed else token_losses(*inputs).view(x.shape[:2]).T
