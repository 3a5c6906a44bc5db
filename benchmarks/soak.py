"""Compares a job under seeded faults and resizes with an undisturbed run: `python -m benchmarks.soak FOLDER`.

The job has phases, experts and Muon, and lives in a MinIO whose data is in the folder. Stop the soak at any time; the
same command takes it up again. How many steps pass between two faults depends on the machine, so a job that nears its
end too soon is amended with more. The undisturbed run is the stored spec, trained from step 0 on the fewest workers.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from tests.sealed_network import seal_network

IS_SEALED = seal_network()  # before any thread has started

from tests.stores import Minio  # noqa: E402
from tests.support import TIERCEL, assert_undisturbed  # noqa: E402
from tiercel.runs.events import Record  # noqa: E402
from tiercel.runs.folder import RunFolder  # noqa: E402

SEED, STEPS_PER_FAULT, LAST_STEPS, LONGEST_WAIT_S, LONGEST_OUTAGE_S = 0, 4, 200, 0.2, 3
FAULTS = {"a worker is killed": 40, "a worker freezes": 10, "a checkpoint is damaged": 15, "the store is out": 15}
FAULTS |= {"the driver is killed": 5, "the job is resized": 15}
LAYOUTS = [(2, 1), (4, 1), (6, 1), (4, 2)]  # workers, and pipeline stages


def spec(text: Path, steps: int) -> dict:
    return {
        "model": {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 2, "window_size": 16},
        "moe": {"num_experts": 4, "layer_freq": 2, "capacity_factor": 1.0},
        "precision": {"mode": 16, "fp16_initial_loss_scale": 2**16, "fp16_loss_scale_window": 50},
        "batch": {"seq_length": 64, "micro_batch_size": 2, "global_batch_size": 14, "rampup_batch_size": [6, 4, steps]},
        "data": {"sources": [str(text)]},
        "optimizer": {"name": "muon"},
        "train": {"max_steps": steps, "checkpoint_every": 3, "keep_checkpoints": 8, "val_samples": 8}
        | {"max_restarts": 1000, "stall_timeout_s": LONGEST_OUTAGE_S + 2, "checkpoint_every_s": None},
        "workers": {"count": 2, "accelerator": "cpu"},
        "parallel": {"expert": 2},
        "phases": [
            {"until_step": steps // 3},
            {"until_step": 2 * steps // 3, "moe": {"capacity_factor": 1.5}},
            {"batch": {"seq_length": 128, "global_batch_size": 10}},
        ],
    }


class Job:
    def __init__(self, spec_file: Path, run: RunFolder, store: Minio) -> None:
        self._spec_file, self.run, self._store = spec_file, run, store
        self._cursor, self._workers, self.newest = 0, [], {"step": 0, "attempt": 0, "time": 0}
        spec = run.read_manifest().spec.model_dump() if run.exists() else json.loads(spec_file.read_text())
        self.last_step = spec["train"]["max_steps"]
        self._layout = LAYOUTS[0]
        self._catch_up()
        self._start()

    def _start(self, *flags: str) -> None:
        command = [*TIERCEL, "train", self._spec_file, "--no-ray", "--run-dir", str(self.run), *flags]
        command += ["--set", f"train.max_steps={self.last_step}"]
        command += ["--set", f"workers.count={self._layout[0]}", "--set", f"parallel.pipeline={self._layout[1]}"]
        with (self._spec_file.parent / "output.log").open("a") as log:
            self.driver = subprocess.Popen(command, start_new_session=True, stdout=log, stderr=log)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.driver.pid, signal.SIGKILL)
        self.driver.wait()

    def finish(self) -> None:
        if self.driver.wait():
            raise SystemExit(f"the driver exited with {self.driver.returncode}; see output.log")

    def lengthen(self, steps: int) -> None:
        self.finish()
        self.last_step += steps
        self._start("--amend")

    def _catch_up(self) -> None:
        for kind, data, cursor in self.run.events.read(self._cursor):
            self._cursor, self.newest = cursor, data if kind == "metrics" else self.newest
            self._workers = [pid for _, pid in data["processes"]] if kind == "joined" else self._workers

    def next_step(self, after: float, attempt: int = 0, least: int = 0) -> Record:
        while self.driver.poll() is None:
            self._catch_up()
            if self.newest["time"] > after and self.newest["attempt"] >= attempt and self.newest["step"] >= least:
                return self.newest
            time.sleep(0.1)
        raise SystemExit(f"the driver exited with {self.driver.returncode} before the last fault; see output.log")

    def _damage_the_newest_checkpoint(self, chance: random.Random) -> None:
        """Never the last one that is whole."""
        summary = self.run.events.summary()
        if (whole := [each for each in self.run.checkpoints() if (each.attempt, each.step) not in summary.damaged])[2:]:
            file = chance.choice([file.place for file in whole[-1].files if file.place.suffix == ".bin"])
            file.write(file.read_bytes()[::-1])

    def suffer(self, fault: str, chance: random.Random) -> None:
        """Returns at the first step after it."""
        worker, attempt = chance.choice(self._workers), self.newest["attempt"]
        if fault == "the store is out":
            with self._store.frozen():
                time.sleep(chance.uniform(0, LONGEST_OUTAGE_S))
        elif fault == "the driver is killed":
            self.close()
            self._layout = chance.choice(LAYOUTS)
            self._start()
        elif fault == "the job is resized":
            self.driver.terminate()  # it saves and stops
            self.driver.wait()
            self._layout = chance.choice([layout for layout in LAYOUTS if layout != self._layout])
            self._start()
        else:
            with suppress(ProcessLookupError):  # its phase has just ended
                os.kill(worker, signal.SIGSTOP)
                if fault == "a checkpoint is damaged":
                    self._damage_the_newest_checkpoint(chance)
                if fault != "a worker freezes":
                    os.kill(worker, signal.SIGKILL)
        self.next_step(time.time(), attempt + (fault != "the store is out"))


def disturb(job: Job, faults: int, journal: Path) -> None:
    """By step and not by the clock, so that the faults cover the whole run on a slow machine too."""
    for number in range(len(journal.read_text().splitlines()), faults):
        if job.last_step - job.newest["step"] < LAST_STEPS // 2:
            job.lengthen(STEPS_PER_FAULT * (faults - number) + LAST_STEPS)
        chance = random.Random(f"{SEED} {number}")
        (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
        job.next_step(time.time(), least=STEPS_PER_FAULT * number + 10)
        time.sleep(chance.uniform(0, LONGEST_WAIT_S))
        began = time.time()
        job.suffer(fault, chance)
        with journal.open("a") as lines:
            print(json.dumps([fault, job.newest["time"] - began]), file=lines)


def main(folder: Path, faults: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (text := folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(50_000)))
    (spec_file := folder / "job.json").write_text(json.dumps(spec(text, STEPS_PER_FAULT * faults + LAST_STEPS)))
    (journal := folder / "faults.jsonl").touch()
    with Minio(data=folder / "minio") as store:
        if not (name := folder / "bucket").exists():
            name.write_text(store.new_bucket())
        os.environ.update(store.env, TIERCEL_STORE=(bucket := name.read_text()))
        calm, disturbed = RunFolder(f"{bucket}/calm"), RunFolder(f"{bucket}/disturbed")
        with closing(Job(spec_file, disturbed, store)) as job:
            disturb(job, faults, journal)
            job.finish()
        (stored := folder / "stored.json").write_text(disturbed.read_manifest().spec.model_dump_json())
        with closing(Job(stored, calm, store)) as job:
            job.finish()
        seconds = defaultdict(list)
        for fault, took in map(json.loads, journal.read_text().splitlines()):
            seconds[fault].append(took)
        for fault, own in seconds.items():
            print(
                f"{fault}: {len(own)} times; the next step after {statistics.median(own):.1f} s, at most {max(own):.1f}"
            )
        assert_undisturbed(disturbed.place, calm.place)
        print(f"all {job.last_step:,} steps and the final weights are bit for bit the same")


if __name__ == "__main__":
    if not IS_SEALED:
        raise SystemExit("storage clients run only in a sealed network, which needs root or user namespaces")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=1000)
    try:
        main((arguments := parser.parse_args()).folder.absolute(), arguments.faults)
    except KeyboardInterrupt:
        raise SystemExit("stopped; the same command takes the soak up again") from None
