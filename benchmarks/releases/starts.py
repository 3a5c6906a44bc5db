"""The wait for a first step, and for the next one after an elastic job's nodes have changed."""

import json
import os
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.machine import heading, row
from benchmarks.timed_job import write_text
from benchmarks.training_step import Shape, spec_for
from tests.ray_cluster import Cluster
from tests.support import TIERCEL, curve, document, reached, wait_for
from tiercel_service import Client

POSTS, CHANGES = 4, 2  # rounds


def _row(name: str, seconds: dict[str, list[float]]) -> None:
    cells = (f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f})" for own in seconds.values())
    row(name, *cells, f"{median(seconds['today']) / median(seconds['first']):.2f}")


@contextmanager
def _service(source: str, home: Path, data: Path) -> Iterator[tuple[Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"TIERCEL_HOME": str(home), "TIERCEL_TOKEN": "benchmark", "TIERCEL_DATA_ROOTS": str(data)}
    env = {**os.environ, **settings, "PYTHONPATH": source}
    server = psutil.Popen([*TIERCEL, "serve", "--port", str(port)], env=env, stderr=subprocess.DEVNULL)

    def is_ready() -> bool:
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
        return False

    try:
        wait_for(is_ready, "the service")
        with Client(f"http://127.0.0.1:{port}", "benchmark") as client:
            yield client, server
    finally:
        server.terminate()
        server.wait()


def _wait_until_idle() -> None:
    wait_for(lambda: psutil.cpu_percent(1) < 35, "an idle machine")


def _resident_megabytes(server: psutil.Process, home: Path) -> float:
    """A fork server leaves its parent, but keeps its environment."""
    processes = {server, *server.children(recursive=True)}
    for process in psutil.process_iter(["environ"]):
        processes |= {process} if (process.info["environ"] or {}).get("TIERCEL_HOME") == str(home) else set()
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def posted(versions: dict[str, str], scratch: Path) -> None:
    """Each service in turn, as two cores hold one Ray. A job before the timed one fills the caches on disk."""
    (data := scratch / "data").mkdir()
    write_text(data)
    job, seconds, memory = spec_for(Shape(1, 256, 128), "workers.cpus=1", "train.max_steps=2"), defaultdict(list), {}
    for number in range(POSTS):
        for name, source in versions.items():
            with _service(source, scratch / name, data) as (client, server):
                _wait_until_idle()
                memory[name] = _resident_megabytes(server, scratch / name)
                for _ in range(1 if number else 2):
                    _wait_until_idle()
                    began, events = time.time(), client.events(client.submit(job)["id"])
                    first, _ = (event.data["time"] for event in events if event.kind == "metrics")
                seconds[name].append(first - began)
    heading("Seconds", "Today", "The first release", "Ratio")
    _row("From `POST /jobs` to the end of the first step", seconds)
    row("Megabytes of an idle service with its Ray", *(f"{size:,.0f}" for size in memory.values()), "")


def elastic(versions: dict[str, str], scratch: Path) -> None:
    """Three nodes with a CPU each, which share this machine. The node that joins is a new one."""
    keys = ("batch={seq_length: 128, micro_batch_size: 2, global_batch_size: 24}", "workers.count=[2, 3]")
    job = document(write_text(scratch), *keys, "train={max_steps: 100000, val_every: 0, checkpoint_every: 5}")
    (spec := scratch / "job.json").write_text(json.dumps(job))
    seconds = {change: {name: [] for name in versions} for change in ("dies", "joins")}

    def wait_for_workers(run_dir: Path, count: int) -> float:
        began = time.time()
        steps = lambda: [r["time"] for r in curve(run_dir) if r["time"] > began and r["workers"] == count]  # noqa: E731
        return wait_for(lambda: time.sleep(0.5) or steps(), f"{count} workers", 300)[0] - began

    with ExitStack() as stack:
        stack.callback((cluster := Cluster({"TIERCEL_HOME": str(scratch)})).close)
        *_, third = (cluster.add_node() for _ in range(3))
        for number in range(CHANGES):
            for name, source in versions.items():
                run_dir, runtime = scratch / f"{name}-{number}", {"env_vars": {"PYTHONPATH": source}}
                submission = cluster.submit(run_dir.name, f"tiercel train {spec} --run-dir {run_dir}", runtime)
                reached(run_dir, 7)
                submission.kill()
                cluster.kill_node(third)
                seconds["dies"][name].append(wait_for_workers(run_dir, 2))
                third = cluster.add_node()
                seconds["joins"][name].append(wait_for_workers(run_dir, 3))
                cluster.stop_job(run_dir.name)
    heading("Seconds until the next step", "Today", "The first release", "Ratio")
    for change, found in seconds.items():
        _row(f"A node {change}", found)
