"""Sampling. A layer keeps its recurrent state or one window of keys, so every token costs the same."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.geglu import gelu
from tiercel.kernels.rglru import decay_rate
from tiercel.model.attention import AttentionBlock
from tiercel.model.griffin import Griffin
from tiercel.model.positions import Positions
from tiercel.model.recurrent import RecurrentBlock


class _Recurrence:
    def __init__(self, block: RecurrentBlock) -> None:
        self._block, self._rate = block, decay_rate(block.recurrent_param)
        self._recent = torch.zeros_like(block.convolution.weight)  # [width, taps], newest last
        self._state: Tensor | None = None

    def __call__(self, x: Tensor, _: Positions) -> Tensor:
        block = self._block
        self._recent = torch.cat([self._recent[:, 1:], block.linear_x(x).view(-1, 1)], dim=1)
        u = ((self._recent * block.convolution.weight).sum(1) + block.convolution.bias).view(1, 1, -1)
        log_decay, gated = self._rate * block.recurrence_gate(u).sigmoid(), block.input_gate(u).sigmoid() * u
        if self._state is not None:
            gated = log_decay.exp() * self._state + (-torch.expm1(2 * log_decay)).sqrt() * gated
        self._state = gated
        return block.output(gated * gelu(block.linear_y(x)))


class _Window:
    def __init__(self, block: AttentionBlock) -> None:
        model, self._block, self._seen = block.blueprint.model, block, 0
        self._groups, self._size = model.num_query_groups, model.head_size
        # Keys and values, as a ring: their order does not matter once they are rotated.
        self._ring = block.query.weight.new_empty(2, self._groups, model.window_size + 1, self._size)

    def __call__(self, x: Tensor, positions: Positions) -> Tensor:
        block = self._block
        query, key, value = (project(x).view(1, 1, -1, self._size) for project in (block.query, block.key, block.value))
        self._ring[:, :, self._seen % self._ring.shape[2]] = torch.stack([positions.rotate(key), value])[:, 0, 0]
        self._seen += 1
        keys, values = self._ring[:, :, : self._seen]
        scores = positions.rotate(query).view(self._groups, -1, self._size) @ keys.mT * self._size**-0.5
        return block.output((scores.softmax(-1) @ values).view(1, 1, -1))


class Decoder:
    """One document, a token at a time, on a whole model."""

    def __init__(self, griffin: Griffin) -> None:
        self._griffin, self._position = griffin, 0
        self._layers: list[Any] = list(griffin.layers.values())
        blocks = (layer.mixer for layer in self._layers)
        self._mixers = [_Recurrence(block) if isinstance(block, RecurrentBlock) else _Window(block) for block in blocks]

    @torch.no_grad()
    def feed(self, token: int) -> Tensor:
        """The logits of the token after this one."""
        griffin, device = self._griffin, self._griffin.embedding.weight.device
        x = griffin.embedding(torch.tensor([[token]], device=device)) * griffin.embedding_scale
        positions = Positions(torch.tensor([[self._position]], device=device), griffin.blueprint.model, x.dtype)
        for layer, mixer in zip(self._layers, self._mixers, strict=True):
            x, _ = layer.feed_forward(x + mixer(layer.mixer_norm(x), positions))
        self._position += 1
        return griffin.logits(griffin.final_norm(x))[0, 0]


def generate(
    griffin: Griffin, prompt: Sequence[int], *, vocabulary: int, temperature: float, top_k: int | None, seed: int
) -> Iterator[int]:
    """Without end. `vocabulary` is the tokenizer's, which may have fewer ids than the model."""
    decoder, generator = Decoder(griffin), torch.Generator().manual_seed(seed)
    for token in prompt[:-1]:
        decoder.feed(token)
    token = prompt[-1]
    while True:
        logits, ids = decoder.feed(token)[:vocabulary].cpu().topk(min(top_k or vocabulary, vocabulary))
        chances = ((logits.double() - logits[0]) / temperature).softmax(0) if temperature else None
        yield (token := int(ids[0 if chances is None else torch.multinomial(chances, 1, generator=generator)]))
