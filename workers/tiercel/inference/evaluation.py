"""Loss and perplexity on any source."""

import math
from typing import NamedTuple

import torch
from torch.utils.data import default_collate

from tiercel.data.cache import Progress, cached_tokens
from tiercel.data.encoding import Encoding
from tiercel.data.streams import TokenStream
from tiercel.data.token_files import TokenFile
from tiercel.inference.described import Described
from tiercel.model.griffin import Griffin
from tiercel.resolving.sources import is_tokenized, source_files
from tiercel.spec.data import Reading
from tiercel.spec.errors import InputError

_TOKENS_PER_BATCH = 8192


class Evaluation(NamedTuple):
    source: str
    tokens: int
    loss: float
    perplexity: float


@torch.no_grad()
def evaluate(
    griffin: Griffin, described: Described, source: str, reading: Reading, max_tokens: int | None, progress: Progress
) -> Evaluation:
    """Cut into samples as training would, but with the last, short one: every token but the first is predicted."""
    files, length = source_files(source, reading), described.seq_length
    if is_tokenized(files):
        opened = list(files[0].place.each(lambda file: TokenFile.open(file.place), files))
    else:
        encoding = Encoding.of(described.require_tokenizer(), described.rules, reading)
        opened = list(cached_tokens(source, files, encoding, progress).opened)
    stream = TokenStream(opened, described.model.vocabulary)
    if (tokens := min(stream.size - 1, max_tokens or stream.size)) < 1:
        raise InputError(f"{source} has no token to predict; name a source with text")

    starts, per_batch = range(0, tokens - tokens % length, length), max(1, _TOKENS_PER_BATCH // length)
    batches = [(starts[at : at + per_batch], length) for at in range(0, len(starts), per_batch)]
    batches += [(range(starts.stop, starts.stop + 1), tokens % length)] if tokens % length else []
    total, width = 0.0, stream.files[0].dtype.itemsize
    resets, device = described.rules.reset_at_documents, griffin.embedding.weight.device
    with progress(f"evaluating {source}", tokens * width) as advance:
        for firsts, size in batches:
            samples = [stream.stretch(first, size, reset_at_documents=resets) for first in firsts]
            batch = {key: tensor.to(device) for key, tensor in default_collate(samples).items()}
            total += griffin(**batch).double().sum().item()
            advance(len(firsts) * size * width)
    return Evaluation(source, tokens, total / tokens, math.exp(min(total / tokens, 700)))
