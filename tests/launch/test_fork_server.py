"""A real fork server, and the choice of nodes for a job's groups."""

import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support import assert_all_end, wait_for
from tiercel.launch import fork_server
from tiercel.spec.capacity import nodes_for


def _describe(files):
    os.write(files[0], b"passed on")
    return os.getppid(), os.environ["GREETING"], Path.cwd(), "lightning" in sys.modules


def _hang(note, _files):
    note.write_text(str(os.getpid()))
    time.sleep(600)


def _die(_files):
    os._exit(3)


@pytest.mark.slow
def test_a_child_works_in_its_callers_stead_and_ends_with_it(tmp_path, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        address = fork_server.start(str(tmp_path), owner.pid)
        assert fork_server.start(str(tmp_path), owner.pid) == address
        monkeypatch.setenv("GREETING", "set after the server began")
        monkeypatch.chdir(tmp_path)
        with (tmp_path / "file").open("wb") as file:
            server, *seen = fork_server.run(address, _describe, [file.fileno()])
        assert seen == ["set after the server began", tmp_path, True]
        assert (tmp_path / "file").read_text() == "passed on"

        with pytest.raises(EOFError):
            fork_server.run(address, _die)

        work = partial(_hang, note := tmp_path / "pid")
        (caller := multiprocessing.get_context("fork").Process(target=fork_server.run, args=(address, work))).start()
        child = psutil.Process(int(wait_for(lambda: note.exists() and note.read_text(), "the child")))
        assert child.ppid() == server
        caller.kill()
        caller.join()
        assert_all_end([child])
        server = psutil.Process(server)
    assert_all_end([server])
    with pytest.raises(fork_server.Unavailable):
        fork_server.run(address, _die)


@pytest.mark.parametrize(
    ("workers", "group", "room", "nodes"),
    [
        (4, 2, {"a": 8, "b": 4, "c": 3}, "bbbb"),
        (8, 4, {"a": 6, "b": 3, "c": 5}, "aaaacccc"),
        (8, 4, {"a": 6, "b": 3, "c": 3}, ""),
    ],
)
def test_no_group_is_divided_between_nodes(workers, group, room, nodes):
    assert nodes_for(workers, group, room) == list(nodes)
