"""What the search for held-out documents adds to preparing a corpus, in time and in memory.

python -m benchmarks.overlap TRAINING_SOURCE VALIDATION_SOURCE [TOKENIZER]
"""

import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median

from benchmarks.machine import hardware, heading, row
from tiercel.data.preparation import find_tokenizer, prepare_data, with_tokenizer
from tiercel.data.tokenizer import Tokenizer
from tiercel.data.validation import held_out_sets
from tiercel.resolving.validation import validate_spec
from tiercel.runs.manifest import PreparedData
from tiercel.spec.job import JobSpec

ROUNDS = 5


def spec_for(sources: list[str], validation: str, tokenizer: str) -> tuple[JobSpec, Tokenizer | None]:
    data = {"sources": sources, "validation": [validation], "tokenizer": tokenizer}
    keys = {"model": {"preset": "griffin-100m"}, "batch": {"seq_length": 2048}, "train": {"max_steps": 1}}
    spec = validate_spec(keys | {"data": data})
    loaded = find_tokenizer(spec)
    return with_tokenizer(spec, loaded), loaded


def timed(spec: JobSpec, tokenizer: Tokenizer | None) -> tuple[float, float]:
    """Give the seconds of tokenizing, and of hashing, searching and writing the held-out set, in an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["TIERCEL_STORE"]:
        started = time.perf_counter()
        data = prepare_data(spec, tokenizer)
        tokenized = time.perf_counter()
        held_out_sets(spec, data)
        return tokenized - started, time.perf_counter() - tokenized


def peak_megabytes(spec: JobSpec, data: PreparedData) -> float:
    tracemalloc.start()
    try:
        held_out_sets(spec, data)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def memory(training: str, validation: str, tokenizer: str, copies: int) -> float:
    """Repeat the training text under links, each of which is searched as a further file would be."""
    with tempfile.TemporaryDirectory() as os.environ["TIERCEL_STORE"], tempfile.TemporaryDirectory() as folder:
        for number in range(copies):
            Path(folder, f"{number}-{Path(training).name}").symlink_to(training)
        spec, loaded = spec_for([folder], validation, tokenizer)
        return peak_megabytes(spec, prepare_data(spec, loaded))


if __name__ == "__main__":
    training, validation = (str(Path(name).absolute()) for name in sys.argv[1:3])
    name = sys.argv[3] if sys.argv[3:] else "bytes"
    rounds = [timed(*spec_for([training], validation, name)) for _ in range(ROUNDS)]
    shares = [search / tokenizing for tokenizing, search in rounds]
    print(hardware())
    heading(f"With the tokenizer {name}", "Measured")
    row("Tokenizing", f"{median(tokenizing for tokenizing, _ in rounds):.2f} s")
    row("The search adds", f"{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")
    for copies in (1, 8):
        row(f"Its peak memory, with {copies} times the text", f"{memory(training, validation, name, copies):.1f} MB")
