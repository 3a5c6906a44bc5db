"""Sampling, with the layers that train. Each keeps a state, so no token is read twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tiercel.model.blocks.base import State
from tiercel.model.griffin import Griffin

_TOKENS_AT_ONCE = 512  # of a prompt; bounds attention's mask


class Decoder:
    """One document, on a whole model."""

    def __init__(self, griffin: Griffin) -> None:
        self._griffin, self._position = griffin, 0
        self._states: defaultdict[int, State] = defaultdict(dict)

    def feed(self, *tokens: int) -> Tensor:
        """The logits of the token after these."""
        device = self._griffin.embedding.weight.device
        for part in torch.tensor([tokens], device=device).split(_TOKENS_AT_ONCE, dim=1):
            positions = self._position + torch.arange(part.shape[1], device=device)
            logits = self._griffin.next_logits(part, positions[None], self._states)
            self._position += part.shape[1]
        return logits[0]


def generate(
    griffin: Griffin, prompt: Sequence[int], *, vocabulary: int, temperature: float, top_k: int | None, seed: int
) -> Iterator[int]:
    """Without end. `vocabulary` is the tokenizer's, which may have fewer ids than the model."""
    decoder, generator = Decoder(griffin), torch.Generator().manual_seed(seed)
    unread = prompt
    while True:
        logits, ids = decoder.feed(*unread)[:vocabulary].cpu().topk(min(top_k or vocabulary, vocabulary))
        chances = ((logits.double() - logits[0]) / temperature).softmax(0) if temperature else None
        unread = [int(ids[0 if chances is None else torch.multinomial(chances, 1, generator=generator)])]
        yield unread[0]
