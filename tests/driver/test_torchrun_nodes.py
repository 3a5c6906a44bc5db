"""torchrun on two nodes, each with a network, a host name and Debian's /etc/hosts of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.ray_cluster import ip
from tests.support import DRILL, assert_undisturbed, events, reached, run_job, spec_file, wait_for, worker
from tiercel.control.network import LOOPBACK_INTERFACES
from tiercel.runs.folder import RunFolder

pytestmark = [pytest.mark.thorough, pytest.mark.ray]  # the second mark asks for the rights to make networks

ADDRESSES = {"node-0": "10.78.0.1", "node-1": "10.78.0.2"}
RENDEZVOUS = {
    "c10d": lambda _: ["--rdzv-backend=c10d", "--rdzv-endpoint=node-0:29400", "--rdzv-id=1"],
    "static": lambda node: [f"--node-rank={node}", "--master-addr=node-0"],
}


@pytest.fixture
def start_agents(tmp_path):
    started = []
    # An earlier test's job may have set these in this process.
    env = {name: value for name, value in os.environ.items() if name not in LOOPBACK_INTERFACES}

    def start(command_of):
        agents = []
        for node, name in enumerate(ADDRESSES):
            lines = [f"{'127.0.1.1' if other == name else address} {other}\n" for other, address in ADDRESSES.items()]
            (hosts := tmp_path / f"hosts-{name}").write_text("".join(["127.0.0.1 localhost\n", *lines]))
            setup = f'hostname {name} && mount --bind {hosts} /etc/hosts && read _ && exec "$@"'
            command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", setup, "-", *map(str, command_of(node))]
            agents.append(psutil.Popen(command, stdin=subprocess.PIPE, env=env))
            wait_for(lambda: agents[-1].name() == "sh", "the node's namespaces")
        started.extend(agents)
        ip(f"link add eth0 netns {agents[0].pid} type veth peer name eth0 netns {agents[1].pid}")
        for agent, address in zip(agents, ADDRESSES.values(), strict=True):
            ip("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0", inside=agent.pid)
        for agent in agents:
            agent.stdin.write(b"\n")
            agent.stdin.close()
        return agents

    yield start
    for agent in started:
        with suppress(psutil.NoSuchProcess):
            for process in [*agent.children(recursive=True), agent]:
                process.kill()


@pytest.mark.parametrize("rendezvous", RENDEZVOUS)
def test_two_nodes_lose_workers_save_at_sigterm_and_end_bit_for_bit(start_agents, tmp_path, text, rendezvous):
    run_job(tmp_path / "undisturbed", text, *DRILL, longer := "train.max_steps=80")
    spec, run_dir = spec_file(tmp_path, text, *DRILL, longer), tmp_path / "run"

    def command_of(node):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=4"]
        train = ["-m", "tiercel_service", "train", spec, "--no-ray", "--run-dir", run_dir]
        return [*torchrun, *RENDEZVOUS[rendezvous](node), *train]

    agents = start_agents(command_of)
    for attempt, rank in enumerate((1, 0), 1):
        reached(run_dir, 7 * attempt, attempt)
        worker(run_dir, rank).kill()
    step = reached(run_dir, 21, 3)["step"]
    for agent in agents:  # as Slurm does before its time limit
        agent.send_signal(signal.SIGTERM)
    for agent in agents:
        agent.wait(60)
    end = events(run_dir, "end")[-1]
    assert (end["outcome"], end["step"]) == ("stopped", RunFolder(run_dir).checkpoint_steps()[-1])
    assert step <= end["step"] < 80

    assert [agent.wait(180) for agent in start_agents(command_of)] == [0, 0]
    assert {host for host, _ in events(run_dir, "joined")[-1]["processes"]} == set(ADDRESSES)
    assert_undisturbed(run_dir, tmp_path / "undisturbed")
