"""A Ray cluster started as an operator would: a head, and nodes that each have a network namespace and an address.

All of it lives inside the tests' sealed network, which leads nowhere.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support import wait_for
from tiercel.launch import janitor

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.77.0.1"


def ip(*commands, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Cluster:
    def __init__(self):
        self.scratch = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        Path(self.scratch, "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray asks the cloud who it is
        self.address, self.url = f"{HEAD}:6379", f"http://{HEAD}:8265"
        self.auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env = {**os.environ, **self.auth, "HOME": self.scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        self.env["PATH"] = f"{Path(RAY).parent}:{os.environ['PATH']}"
        self.nodes, self._added = {}, 0
        ip(f"address add {HEAD}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self.start_head()

    def start_head(self):
        options = ["--head", "--num-cpus=0", f"--dashboard-host={HEAD}", f"--temp-dir={self.scratch}"]
        self.head = self._start([], HEAD, *options)
        wait_for(lambda: self._alive(HEAD), "the head")

    def _start(self, prefix, address, *options, **settings):
        command = [*prefix, RAY, "start", "--block", f"--node-ip-address={address}", "--object-store-memory=80000000"]
        with Path(self.scratch, f"{address}.log").open("ab") as log:
            env = {**self.env, janitor.MARK: self.scratch}
            return psutil.Popen(
                [*command, *options], stdout=log, stderr=log, env=env, start_new_session=True, **settings
            )

    def _alive(self, address):
        headers = {"Authorization": f"Bearer {self.auth['RAY_AUTH_TOKEN']}"}
        with suppress(httpx.HTTPError):
            answer = httpx.get(f"{self.url}/api/v0/nodes", headers=headers, trust_env=False).raise_for_status()
            nodes = answer.json()["data"]["result"]["result"]
            return next((n["node_id"] for n in nodes if n["node_ip"] == address and n["state"] == "ALIVE"), None)

    def add_node(self, setup="true"):
        """With one CPU. `setup` is a shell command that runs in the node's own mount namespace."""
        self._added += 1
        address, link = f"10.77.0.{1 + self._added}", f"node{self._added}"
        prefix = ["unshare", "--net", "--mount", "sh", "-c", f'{setup} && read _ && exec "$@"', "-"]
        node = self._start(prefix, address, f"--address={self.address}", "--num-cpus=1", stdin=subprocess.PIPE)
        wait_for(lambda: node.name() == "sh", "the node's namespace")
        ip(
            f"link add {link} type veth peer name eth0 netns {node.pid}",
            f"link set {link} up",
            f"route add {address} dev {link}",
        )
        inner = ("link set lo up", "link set eth0 up", f"address add {address}/32 dev eth0")
        ip(*inner, f"route add {HEAD} dev eth0", f"route add 10.77.0.0/24 via {HEAD}", inside=node.pid)
        node.stdin.write(b"\n")
        node.stdin.close()
        self.nodes[address] = (node, wait_for(lambda: self._alive(address), f"node {address}"))
        return address

    def kill_node(self, address):
        _kill_tree(self.nodes.pop(address)[0])

    def claim_an_autoscaler(self, *groups):
        """Tells Ray what an autoscaler would: the node groups that it may add, as (resources, count)."""
        script = f"""
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig
groups = [dict(name=str(n), resources=kind, max_count=count) for n, (kind, count) in enumerate({groups})]
ray._raylet.GcsClient(address="{self.address}").report_cluster_config(ClusterConfig(node_group_configs=groups).SerializeToString())
"""
        subprocess.run([sys.executable, "-c", script], env=self.env, check=True)

    def start_ray(self, *arguments):
        return subprocess.Popen(
            [RAY, *arguments], env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def close(self):
        for process in [*(node for node, _ in self.nodes.values()), self.head]:
            _kill_tree(process)
        janitor.sweep(self.scratch)
        ip(f"address delete {HEAD}/32 dev lo")


def _kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    root.wait()
