"""`python -m benchmarks.starts [served] [elastic]`: how long a job under Ray waits for its next step."""

from tests.sealed_network import seal_network

if not seal_network():  # before any thread has started
    raise SystemExit("Ray runs only in a sealed network, which needs root or user namespaces")

import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.machine import hardware, heading, row
from benchmarks.timed_job import write_text
from benchmarks.training_step import Shape, spec_for
from tests.ray_cluster import Cluster
from tests.service.running import RunningService
from tests.support import curve, document, reached, wait_for, worker

JOBS, CHANGES = 4, 2  # rounds
_PHASE_STEPS = 3


def _rows(seconds: dict[str, list[float]]) -> None:
    heading("Until the end of the next step", "Seconds")
    for name, own in seconds.items():
        row(name, f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f})")


def _wait_until_idle() -> None:
    wait_for(lambda: psutil.cpu_percent(1) < 35, "an idle machine")


def _resident_megabytes(service: RunningService) -> float:
    """Add up the service's descendants, and any process that has left its parent and kept its environment."""
    processes, total = {service.process, *service.process.children(recursive=True)}, 0
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("TIERCEL_HOME") == str(service.home):
            processes.add(process)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def _time_a_job(service: RunningService) -> dict[str, float]:
    phases = f"phases=[{{until_step: {_PHASE_STEPS}}}, {{optimizer: {{lr: 1e-4}}}}]"
    spec = spec_for(Shape(1, 256, 128), "workers.cpus=1", "train.max_steps=100000", phases)
    _wait_until_idle()
    posted_at, job = time.time(), service.client.submit(spec)
    run_dir = service.home / "runs" / job["id"]
    reached(run_dir, _PHASE_STEPS + 3)
    times, killed_at = [record["time"] for record in curve(run_dir)], time.time()
    worker(run_dir, 0).kill()
    recovered_at = reached(run_dir, 1, attempt=3)["time"]
    service.client.cancel(job["id"])
    service.wait_until(job, lambda job: job["state"] == "cancelled")
    return {
        "From `POST /jobs`": times[0] - posted_at,
        "From the last step of a phase": times[_PHASE_STEPS] - times[_PHASE_STEPS - 1],
        "From the death of a worker": recovered_at - killed_at,
    }


def served(scratch: Path) -> None:
    """Time one-worker jobs on a service with its own Ray. A job before the timed ones fills the caches on disk."""
    (data := scratch / "data").mkdir()
    write_text(data)
    with RunningService(scratch / "home", data) as service:
        wait_for(lambda: "Ray is ready" in service.log, "Ray")
        _wait_until_idle()
        memory = _resident_megabytes(service)
        _, *rounds = (_time_a_job(service) for _ in range(1 + JOBS))
    _rows({name: [each[name] for each in rounds] for name in rounds[0]})
    print(f"\nAn idle service with its Ray holds {memory:,.0f} MB.")


def elastic(scratch: Path) -> None:
    """Time a job on three nodes with a CPU each, which share this machine. The node that joins is a new one."""
    keys = ("batch={seq_length: 128, micro_batch_size: 2, global_batch_size: 24}", "workers.count=[2, 3]")
    job = document(write_text(scratch), *keys, "train={max_steps: 100000, val_every: 0, checkpoint_every: 5}")
    (spec := scratch / "job.json").write_text(json.dumps(job))
    run_dir, seconds = scratch / "run", defaultdict(list)

    def wait_for_workers(count: int) -> float:
        began = time.time()

        def steps() -> list[float]:
            time.sleep(0.5)
            return [each["time"] for each in curve(run_dir) if each["time"] > began and each["workers"] == count]

        return wait_for(steps, f"{count} workers", 300)[0] - began

    with closing(Cluster({"TIERCEL_HOME": str(scratch)})) as cluster:
        *_, third = (cluster.add_node() for _ in range(3))
        submission = cluster.submit("elastic", f"tiercel train {spec} --run-dir {run_dir}")
        reached(run_dir, 7)
        submission.kill()
        for _ in range(CHANGES):
            cluster.kill_node(third)
            seconds["From the death of an elastic job's node"].append(wait_for_workers(2))
            third = cluster.add_node()
            seconds["From the arrival of a new node"].append(wait_for_workers(3))
    _rows(seconds)


if __name__ == "__main__":
    parts = {"served": served, "elastic": elastic}
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    print(hardware())
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))
