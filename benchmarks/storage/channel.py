"""A driver's work for 1,024 ranks, and what rank 0 of a real job receives."""

import multiprocessing
import os
import re
import resource
import signal
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support import TIERCEL, curve, document, reached, spec_file, wait_for, worker
from tiercel.control.attempt import Attempt
from tiercel.control.channel import ControlClient, ControlServer
from tiercel.control.stalls import StallDetector
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.driver.recorder import Recorder
from tiercel.driver.watchdog import DriverContext, Watchdog
from tiercel.runs.folder import RunFolder
from tiercel.spec.job import JobSpec

RANKS = 1024
SILENT = 777  # the rank that freezes
STEP_S = 0.2
SAVE_EVERY = 150
CHUNKS = 100  # in each rank's part of a checkpoint
MEASURED_S = 60


def simulate(attempt: Attempt, ranks: list[int], must_hang: "multiprocessing.Event") -> None:
    """Run real control clients with no model behind them, until they are told to hang."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        clients = {rank: stack.enter_context(ControlClient(attempt, rank)) for rank in ranks}
        step = 0
        tensors = {f"t{n}": {"boxes": [["file", 0, 2**24, "0" * 32, [0, 0], [2048, 2048]]]} for n in range(CHUNKS)}
        while not must_hang.wait(STEP_S):
            step += 1
            for rank, control in clients.items():
                control.advance(stepped=True)
                if not rank:
                    control.record("metrics", step=step, **dict.fromkeys("abcdefghijklmno", 0.123456789))
                if step % SAVE_EVERY == 0:
                    part = {"files": {}, "tensors": tensors}
                    control.send("saved", step=step, rank=rank, part=part, keeps_all=False, may_be_left=False)
        time.sleep(3600)


def many_ranks(run_dir: Path, ranks: int, silent: int, measured_s: float, timeout_s: float) -> tuple[float, str]:
    """Measure the share of a core that the driver uses, and give what it says once a rank is frozen."""
    spec, folder = JobSpec.parse(document("text", f"train.stall_timeout_s={timeout_s}")), RunFolder(run_dir)
    stall_detector, context = StallDetector(ranks, timeout_s), multiprocessing.get_context("spawn")
    with (
        folder.writing() as events,
        Recorder(spec, folder, events, stall_detector, None) as recorder,
        ControlServer("127.0.0.1", stall_detector, recorder.handle_message) as server,
    ):
        attempt, must_hang = Attempt(spec, {}, RunFolder(run_dir), 1, ranks, server.address), context.Event()
        groups = [rank for rank in range(ranks) if rank != silent], [silent]
        processes = [context.Process(target=simulate, args=(attempt, group, must_hang)) for group in groups]
        try:
            for process in processes:
                process.start()
            wait_for(lambda: len(stall_detector.members) == ranks and stall_detector.is_stepping, "all ranks")
            with Watchdog(
                attempt, server, recorder, DriverContext(LocalLauncher(), threading.Event(), lambda: None)
            ) as watch:
                used = time.process_time()
                time.sleep(measured_s)
                used = time.process_time() - used
                must_hang.set()
                os.kill(processes[1].pid, signal.SIGSTOP)
                return used / measured_s, str(wait_for(lambda: watch.failure, "the stall"))
        finally:
            for process in processes:
                process.kill()


def received_per_step(scratch: Path, seq_length: int) -> float:
    """Measure the bytes a step on all of rank 0's sockets, as the kernel counts them, in a job of two workers."""
    text = scratch / "text.txt"
    text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(9999)))
    batch = f"batch={{seq_length: {seq_length}, micro_batch_size: 2, global_batch_size: 8}}"
    spec = spec_file(scratch, text, batch, "workers.count=2", "train={max_steps: 100000, val_every: 0}")
    run_dir = scratch / f"length-{seq_length}"
    command = [*TIERCEL, "train", spec, "--no-ray", "--run-dir", run_dir]

    def count(step: int) -> tuple[int, int]:
        reached(run_dir, step)
        first = worker(run_dir, 0)
        first.suspend()
        time.sleep(0.5)
        sockets = re.split(r"\n(?=\S)", subprocess.check_output(["ss", "--tcp", "--info", "--processes"], text=True))
        own = "".join(lines for lines in sockets if f"pid={first.pid}," in lines)
        counted = sum(map(int, re.findall(r"bytes_received:(\d+)", own))), len(curve(run_dir))
        first.resume()
        return counted

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        (before, first_step), (after, last_step) = count(5), count(405)
        driver.terminate()
    return (after - before) / (last_step - first_step)


def main(scratch: Path) -> None:
    """Print the driver's load with many ranks, and rank 0's traffic at two sequence lengths."""
    share, said = many_ranks(scratch / "many", RANKS, SILENT, MEASURED_S, timeout_s=20)
    print(f"{RANKS:,} ranks: the driver uses {share:.1%} of a core, and says: {said}")
    for seq_length in (32, 2048):
        print(f"seq_length {seq_length}: rank 0 receives {received_per_step(scratch, seq_length):,.0f} bytes a step")
