"""A training step. The jobs that are compared live side by side, and all but one are frozen at any time."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks.machine import heading, row
from benchmarks.peer import transformers_rates
from benchmarks.timed_job import write_text
from benchmarks.training_step import EXPERTS, LONG, SHORT, Shape, spec_for
from tests.support import TIERCEL, curve, wait_for
from tiercel import JobSpec

ROUNDS, STEPS = 6, 3  # in a turn, after one that is not timed
Turn = Callable[[], float]  # gives tokens per second


@contextmanager
def _job(source: str, document: dict, run_dir: Path) -> Iterator[Turn]:
    (spec := run_dir.with_suffix(".json")).write_text(json.dumps(document))
    env = {**os.environ, "PYTHONPATH": source, "TIERCEL_HOME": f"{run_dir}-home"}
    command = [*TIERCEL, "train", spec, "--no-ray", "--run-dir", run_dir]
    driver = subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, start_new_session=True)

    def turn() -> float:
        os.killpg(driver.pid, signal.SIGCONT)
        began = time.time()

        def timed() -> list[float]:
            assert driver.poll() is None, f"{command} has failed"
            found = [each["tokens_per_second"] for each in curve(run_dir) if each["time"] > began and each["step"] > 1]
            return found[1 : 1 + STEPS] * (len(found) > STEPS)

        rates = wait_for(lambda: time.sleep(0.2) or timed(), "a turn", 900)
        os.killpg(driver.pid, signal.SIGSTOP)
        return median(rates)

    try:
        yield turn
    finally:
        os.killpg(driver.pid, signal.SIGKILL)


@cache
def _peer(shape: Shape) -> Iterator[float]:
    next(rates := transformers_rates(JobSpec.parse(spec_for(shape)).model, shape.batch, shape.time))
    return rates


def _turn_of_the_peer(shape: Shape) -> float:
    return median(islice(_peer(shape), STEPS))


def _spread(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _compare(name: str, versions: dict[str, str], folder: Path, shape: Shape, *keys: str, with_peer: bool) -> None:
    folder.mkdir()
    document = spec_for(shape, "train.max_steps=100000", "train.checkpoint_every=100000", *keys)
    write_text(folder)
    with ExitStack() as stack:
        turns = {key: stack.enter_context(_job(source, document, folder / key)) for key, source in versions.items()}
        if with_peer:
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            turns["peer"] = lambda: process.submit(_turn_of_the_peer, shape).result()
        for key in versions:  # until both have started
            turns[key]()
        rounds = [{key: turn() for key, turn in turns.items()} for _ in range(ROUNDS)]
    rates = {key: [each[key] for each in rounds] for key in turns}
    memory = (f"{curve(folder / key)[-1]['peak_memory_bytes'] / 2**20:,.0f}" for key in versions)
    others = (_spread(rates["today"], rates[key]) for key in list(turns)[1:])
    row(name, f"{median(rates['today']):,.0f}", *others, " against ".join(memory))


def compiled(versions: dict[str, str], scratch: Path) -> None:
    heading("Compiled", "Tokens/s", "Times the first release", "Times transformers", "Peak MiB")
    for shape in (SHORT, LONG):
        name = f"{shape.batch} x {shape.time:,}"
        _compare(name, versions, scratch / str(shape.time), shape, "train.compile=true", with_peer=True)


def others(versions: dict[str, str], scratch: Path) -> None:
    heading("Not compiled, 4 x 512", "Tokens/s", "Times the first release", "Peak MiB")
    configurations = {
        "fp32": (),
        "bf16, 8 experts": ("precision=bf16", EXPERTS),
        "FP8": ("precision={fp8: hybrid}",),
        "Two workers": ("workers={count: 2, cpus: 1}", "batch.global_batch_size=8"),
    }
    for number, (name, keys) in enumerate(configurations.items()):
        _compare(name, versions, scratch / str(number), SHORT, *keys, with_peer=False)
