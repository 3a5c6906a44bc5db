"""What a phase is validated on. Each sample has `buckets`: for each label, the sum that its loss goes into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercel.data.corpus import Samples
from tiercel.data.streams import Dataset, Sample, Stream
from tiercel.data.tasks import Task, read_task
from tiercel.data.tokenizer import Tokenizer
from tiercel.spec.course import Phase
from tiercel.spec.errors import InputError, Problem, SpecError

_FEWEST_SAMPLES = 64  # of each source, where it has them and `val_samples` is no lower


class ValidationInputs(NamedTuple):
    """What takes the tokenizer, which only the driver loads."""

    token_bytes: NDArray[np.int32] | None = None  # [vocabulary]
    tasks: Sequence[Task] = ()


def read_tasks(phase: Phase, tokenizer: Tokenizer | None) -> list[Task]:
    spec, tasks = phase.spec, []
    for index, path in enumerate(spec.data.tasks):
        try:
            if tokenizer is None:
                raise InputError("a task is text, and the run has no tokenizer; name one in data.tokenizer")
            tasks.append(read_task(path, tokenizer, spec.data, spec.batch.seq_length))
        except InputError as error:
            raise SpecError([Problem(phase.path("data", "tasks", index), str(error))]) from None
    return tasks


def validation_inputs(phase: Phase, tokenizer: Tokenizer | None) -> ValidationInputs:
    spec = phase.spec
    if not (tokenizer and spec.train.val_every):
        return ValidationInputs()
    return ValidationInputs(tokenizer.token_bytes(spec.model.vocabulary, spec.data), read_tasks(phase, tokenizer))


@dataclass(frozen=True)
class BySource(Dataset):
    """Chosen samples of the validation's sources, each of which has a bucket."""

    blend: Samples
    chosen: Sequence[tuple[int, int]] | None = None  # sources, and samples in their own order. None: the blend's

    @property
    def is_remote(self) -> bool:
        return self.blend.is_remote

    def __len__(self) -> int:
        return len(self.blend if self.chosen is None else self.chosen)

    def __getitem__(self, position: int) -> Sample:
        source, index = self.blend.origin(position)[::2] if self.chosen is None else self.chosen[position]
        sample = self.blend.read(source, index, with_mask=True)
        return sample | {"buckets": np.full_like(sample["labels"], source)}


def beyond_the_blend(blend: Samples) -> BySource:
    """More of each source that the blend has little of, and the short last sample of one that is taken whole."""
    spec, chosen = blend.spec, list[tuple[int, int]]()
    fewest = min(_FEWEST_SAMPLES, spec.train.val_samples or _FEWEST_SAMPLES)
    for source, (stream, first, size) in enumerate(blend.spans):
        taken = blend.mix.drawn_from(source, len(blend))
        wanted = min(size, max(taken, fewest))
        has_rest = bool(spec.data.validation) and wanted == size and _has_rest(stream, spec.batch.seq_length)
        chosen += [(source, first + index) for index in range(taken, wanted + has_rest)]
    return BySource(blend, chosen)


def _has_rest(stream: Stream, seq_length: int) -> bool:
    return stream.count_samples(seq_length, with_rest=True) > stream.count_samples(seq_length)
