"""Runs a private, single-node Ray cluster, which connects to nothing but loopback."""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tiercel.adapters.ray_core import use_a_free_agent_port
from tiercel.control.network import LOOPBACK_INTERFACES
from tiercel.ray_cluster import janitor

_MAX_TEMP_PATH = 20  # characters; Ray adds about 85 to reach its Unix sockets, whose limit is 107


class PrivateRay(NamedTuple):
    """How to reach a private Ray cluster."""

    address: str  # of its GCS
    jobs_url: str
    token: str
    logs: str  # the folder


@contextmanager
def private_ray(*, log_to_driver: bool) -> Iterator[PrivateRay]:
    """Start a head and connect this process to it. Ray's processes get a private HOME."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its network settings on import, so it must not be imported before this")
    default = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="tiercel-", dir=default if len(default) < _MAX_TEMP_PATH else "/tmp"))
    # Unless this file exists, Ray asks the cloud metadata services who it is, even with statistics off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    command = [sys.executable, "-P", "-m", janitor.__name__, str(scratch)]
    janitor_process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )
    home = str(Path.home())
    token = secrets.token_hex(32)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        {**LOOPBACK_INTERFACES, janitor.MARK: str(scratch)},
        HOME=str(scratch),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=token,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name: use 127.0.0.1, not the routable address
    )
    import ray

    use_a_free_agent_port()
    try:
        context: Any = ray.init(
            "local",
            include_dashboard=True,  # it serves the Jobs API, and the State API that Ray Train polls
            dashboard_port=0,
            object_store_memory=2**27,  # nothing large goes through it
            log_to_driver=log_to_driver,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(scratch),
        )
        os.environ["HOME"] = home
        address = context.address_info["gcs_address"]
        # Ray's job supervisor looks here when it sees several Rays on the machine.
        (scratch / "ray_current_cluster").write_text(address)
        yield PrivateRay(address, f"http://{context.dashboard_url}", token, str(scratch / "session_latest" / "logs"))
    finally:
        ray.shutdown()
        janitor_process.communicate()  # closes its standard input, and waits for the cleanup


def remove_closed_logs(logs: Path, older_than_s: float) -> None:
    """Remove the logs of this process's Ray that nothing writes any more. Ray would keep those of every job."""
    in_use: set[str] = set()
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            in_use.update(file.path for file in process.open_files() if file.mode != "r")
    for file in logs.resolve().rglob("*"):
        with suppress(OSError):
            if file.is_file() and str(file) not in in_use and time.time() - file.stat().st_mtime > older_than_s:
                file.unlink()
