"""Kills a job at 100 seeded random moments, and compares its end with a run that nothing disturbed.

Four kills in five hit a worker, and the rest the driver with all its processes. The runs go into a folder, or under
the URL that is given: `python -m benchmarks.soak [URL]`.
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

import tiercel
from tiercel.runs.folder import RunFolder
from tiercel.stores import locate

KILLS, STEPS, SEED, LONGEST_WAIT_S = 100, 1000, 0, 0.4
SPEC = {
    "model": {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 2, "window_size": 16},
    "moe": {"num_experts": 4, "layer_freq": 2, "capacity_factor": 1.0},
    "precision": {"mode": 16, "fp16_initial_loss_scale": 2**16, "fp16_loss_scale_window": 50},
    "batch": {"seq_length": 64, "micro_batch_size": 2, "global_batch_size": 16, "rampup_batch_size": [4, 4, 4000]},
    "data": {"sources": [f"{sysconfig.get_path('stdlib')}/*.py"]},
    "train": {"max_steps": STEPS, "checkpoint_every": 5, "val_samples": 8, "max_restarts": KILLS},
    "workers": {"count": 2, "accelerator": "cpu"},
    "parallel": {"expert": 2},
}
RESULTS = ("step", "data_hash", "loss", "grad_norm", "loss_scale", "val_loss")


def start(run: RunFolder) -> subprocess.Popen:
    command = [sys.executable, "-m", "tiercel_service", "train", os.environ["TIERCEL_HOME"] + "/job.json", "--no-ray"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*command, "--run-dir", str(run)], start_new_session=True, **quiet)


def next_step(run: RunFolder, driver: subprocess.Popen, after_attempt: int, cursor: int, least: int = 1) -> dict:
    while driver.poll() is None:
        for kind, data, _ in run.events.read(cursor):
            if kind == "metrics" and data["attempt"] > after_attempt and data["step"] >= least:
                return data
        time.sleep(0.05)
    raise SystemExit(f"the driver exited with {driver.returncode} before the last kill")


def disturb(run: RunFolder) -> dict[str, list[float]]:
    """Gives the seconds from each kill to the next finished step."""
    chance, recoveries, driver = random.Random(SEED), defaultdict(list), start(run)
    attempt, cursor = 1, 0
    # By step and not by the clock, so that the kills cover the whole run on a machine of any speed.
    for moment in sorted(chance.sample(range(1, STEPS - 30), KILLS)):
        next_step(run, driver, attempt - 1, cursor, moment)
        time.sleep(chance.uniform(0, LONGEST_WAIT_S))
        victim, cursor, killed_at = (
            "worker" if chance.random() < 0.8 else "driver",
            run.events.summary().cursor,
            time.time(),
        )
        if victim == "worker":
            processes = [data["processes"] for kind, data, _ in run.events.read() if kind == "joined"][-1]
            os.kill(processes[chance.randrange(2)][1], signal.SIGKILL)
        else:
            os.killpg(driver.pid, signal.SIGKILL)
            driver.wait()
            driver = start(run)
        step = next_step(run, driver, attempt, cursor)
        attempt = step["attempt"]
        recoveries[victim].append(step["time"] - killed_at)
    if driver.wait():
        raise SystemExit(f"the driver exited with {driver.returncode}")
    return recoveries


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIERCEL_HOME"] = scratch
        Path(scratch, "job.json").write_text(json.dumps(SPEC))
        store = locate(sys.argv[1] if sys.argv[1:] else scratch)
        os.environ["TIERCEL_STORE"] = str(store)
        runs = calm, disturbed = RunFolder(store / "calm"), RunFolder(store / "disturbed")
        start(calm).wait()
        for victim, seconds in disturb(disturbed).items():
            usual, longest = statistics.median(seconds), max(seconds)
            print(f"{victim}: {len(seconds)} kills; recovery in {usual:.1f} s, at most {longest:.1f}")
        curves = [[[record.get(key) for key in RESULTS] for record in run.events.true_curve()] for run in runs]
        torch.testing.assert_close(*(dict(tiercel.load(str(run)).named_parameters()) for run in runs), atol=0, rtol=0)
        if curves[0] != curves[1]:
            raise SystemExit("the curves differ")
        print(f"all {len(curves[0])} steps and the final weights are bit for bit the same")


if __name__ == "__main__":
    main()
