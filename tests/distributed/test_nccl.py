"""NCCL's own library writes the logs that these tests read. Without a GPU it gets no further than looking for a
network interface, so the line that names its choice is put together from the library's format strings."""

import mmap
import os
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

from tiercel.distributed.nccl import DebugLog, NodeNetwork, describe_links

FAILS_TO_START = """
import ctypes, os, sys
from tiercel.distributed.nccl import DebugLog
with DebugLog().during_setup():
    ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))
print({name: value for name, value in os.environ.items() if name.startswith("NCCL_DEBUG")})
"""


@pytest.fixture(scope="module")
def library():
    return next(file.locate() for file in files("nvidia-nccl-cu13") if file.name.startswith("libnccl.so"))


def start(library, **env):
    command, env = [sys.executable, "-c", FAILS_TO_START, library], {**os.environ, "NCCL_SOCKET_IFNAME": "none", **env}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


def test_warnings_are_passed_on_and_the_rest_is_kept_out_of_the_log(library):
    run = start(library, NCCL_DEBUG="WARN")
    assert "NCCL WARN Bootstrap : no socket interface found" in run.stderr
    assert ("NCCL INFO" in run.stderr, run.stdout) == (False, "{'NCCL_DEBUG': 'WARN'}\n")


def test_a_user_who_asks_for_its_log_gets_it(library, tmp_path):
    assert "NCCL INFO" in start(library, NCCL_DEBUG="INFO").stdout
    start(library, NCCL_DEBUG="WARN", NCCL_DEBUG_FILE=str(tmp_path / "own"))
    assert "NCCL WARN" in (tmp_path / "own").read_text()


def test_the_choice_is_read_and_tcp_between_nodes_is_a_warning(library):
    level, choice, tcp = "NCCL INFO ", "Using network %s", "Socket"
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as strings:
        assert all(strings.find(text.encode()) > 0 for text in (level, f"{choice}\0", f"{tcp}\0"))
    with (log := DebugLog()).during_setup():
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(f"{level}{choice % tcp}\n")

    fast, slow = NodeNetwork("a", "IB"), NodeNetwork("b", log.network)
    assert describe_links([fast, slow, slow]).startswith("warning: NCCL has fallen back to TCP on 1 of 2 nodes (b)")
    assert describe_links([fast, NodeNetwork("b", "IB")]) == "NCCL joins the 2 nodes by its network IB"
    assert "one node" in describe_links([slow, slow])
