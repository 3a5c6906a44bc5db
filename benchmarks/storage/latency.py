"""What a distant bucket adds to a step: its checkpoints, its events and the reading of its samples together.

Two jobs take short turns, so that a shared machine's changing speed meets both alike. The thread that trains has one
core, as on a node; all the job's other threads, its driver and the bucket's server have the others.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tests.stores import BadLink, Minio
from tests.support import TIERCEL, curve, spec_file, worker
from tiercel.data.token_files import TokenWriter, type_for
from tiercel.storage import locate

DELAY_S, STEP_S, SAVE_EVERY = 0.05, 0.2, 50
WARM_UP, TURNS, TURN_S = 20, 40, 3.0
TOKENS, MEAN_DOCUMENT, VOCABULARY = 10**9, 500, 8192
KEYS = (
    f"model={{num_layers: 6, hidden_size: 192, num_attention_heads: 4, window_size: 64, vocab_size: {VOCABULARY}}}",
    "batch={seq_length: 32, micro_batch_size: 8, global_batch_size: 8}",
    "train={max_steps: 100000, val_every: 0, checkpoint_every: 100000}",
)
TRAINING_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


def write_source(prefix: Path) -> None:
    """Write a pair of token files with random documents."""
    rng = np.random.default_rng(0)
    size = 10**7
    with TokenWriter(prefix.with_suffix(".idx"), type_for(VOCABULARY)) as writer:
        for _ in range(TOKENS // size):
            ends = np.unique([*rng.integers(1, size, size // MEAN_DOCUMENT), size])
            writer.write(rng.integers(VOCABULARY, size=size, dtype=np.uint16), ends)
        writer.finish()


class Job:
    """A running job, which is frozen between its turns."""

    def __init__(self, driver: subprocess.Popen, run_dir: object) -> None:
        while len(curve(run_dir)) < WARM_UP:
            if driver.poll() is not None:
                raise SystemExit(f"{driver.args} failed")
            time.sleep(1)
        self._driver, self._run_dir, self._worker = driver, run_dir, worker(run_dir, 0)
        self._turns: list[tuple[float, float]] = []
        os.killpg(driver.pid, signal.SIGSTOP)
        os.sched_setaffinity(self._worker.pid, [TRAINING_CORE])

    def take_turn(self) -> None:
        """Let the job run for a while, with its new threads kept off the training core."""
        placed, start = {self._worker.pid}, time.time()
        os.killpg(self._driver.pid, signal.SIGCONT)
        while time.time() < start + TURN_S:
            for thread in set(map(int, os.listdir(f"/proc/{self._worker.pid}/task"))) - placed:  # noqa: PTH208
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, OTHER_CORES)
                placed.add(thread)
            time.sleep(0.05)
        os.killpg(self._driver.pid, signal.SIGSTOP)
        self._turns.append((start, time.time()))

    def mean_step_s(self) -> float:
        """Give the mean wall-clock time of a step, including the pauses for checkpoints."""
        ends = [record["time"] for record in curve(self._run_dir) if record["time"] > self._turns[0][0]]
        running = sum(max(0, min(stop, ends[-1]) - max(start, ends[0])) for start, stop in self._turns)
        return running / (len(ends) - 1)


@contextmanager
def started(scratch: Path, run_dir: object, source: object, *keys: str, env: dict | None = None) -> Iterator[Job]:
    """Start a job, and give it once it has warmed up."""
    command = [*TIERCEL, "train", spec_file(scratch, source, *KEYS, *keys), "--no-ray", "--run-dir", str(run_dir)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, start_new_session=True, **quiet) as driver:
        try:
            yield Job(driver, run_dir)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)


def length_for_a_step(scratch: Path) -> str:
    """Find the `seq_length` override with which a step takes about STEP_S. A longer step would hide more latency."""

    def step_s(length: int) -> float:
        with started(scratch, scratch / str(length), scratch / "tokens", f"batch.seq_length={length}") as job:
            job.take_turn()
            return job.mean_step_s()

    short, long = step_s(8), step_s(48)
    return f"batch.seq_length={max(1, round(8 + 40 * (STEP_S - short) / (long - short)))}"


def main(scratch: Path) -> None:
    """Print the step time in a local folder, and what a distant bucket adds to it."""
    write_source(scratch / "tokens")
    os.sched_setaffinity(0, OTHER_CORES)  # which the server, the relay and the jobs inherit
    with Minio() as minio, BadLink(minio, DELAY_S) as link:
        os.environ.update(minio.env)
        bucket = locate(minio.new_bucket())
        for name in ("tokens.bin", "tokens.idx"):
            locate(scratch / name).copy_to(bucket / name)
        os.sync()
        length, saving = length_for_a_step(scratch), f"train.checkpoint_every={SAVE_EVERY}"
        with (
            started(scratch, scratch / "run", scratch / "tokens", length) as near,
            started(scratch, bucket / "run", bucket / "tokens", length, saving, env=link.env) as far,
        ):
            for _ in range(TURNS):
                near.take_turn()
                far.take_turn()
            alone, distant = near.mean_step_s(), far.mean_step_s()
    os.sched_setaffinity(0, [TRAINING_CORE, *OTHER_CORES])
    print(f"{length}: {alone * 1e3:.1f} ms in a folder with no saves, and {distant / alone - 1:+.1%} in the bucket")
