"""A real PostgreSQL server, on loopback inside the tests' own network."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support import require

FAR_ADDRESS = "127.0.0.2"  # the same server, by a link that can be cut
_given_ports = set()


def free_port():
    """Give a port that is free, and that no earlier call gave: its server may not have started yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


@contextmanager
def link_cut():
    """Every packet to or from that address vanishes, as when a node loses power: neither end gets a reset."""
    require(shutil.which("nft"), "nftables is not installed")
    chain = f"type filter hook input priority 0; ip saddr {FAR_ADDRESS} drop; ip daddr {FAR_ADDRESS} drop;"
    subprocess.run(["nft", f"table ip cut {{ chain input {{ {chain} }}; }}"], check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete table ip cut"], check=True)


class Postgres:
    def __init__(self, port=None):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")), shutil.which("pg_ctl")]
        require(found[0], "PostgreSQL's server is not installed")
        self._bin, self._folder = Path(found[0]).parent, Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        self.port, self.password = port or free_port(), secrets.token_hex(8)
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        (self._folder / "password").write_text(self.password)
        for path in (self._folder, self._folder / "password") if self._user else ():
            shutil.chown(path, self._user)
        self._run(
            "initdb", "--username=tiercel", "--auth=scram-sha-256", "--pwfile=password", "--no-sync", "--encoding=UTF8"
        )
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1,{FAR_ADDRESS} -c unix_socket_directories='' -c fsync=off"
        )
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def _run(self, program, *arguments):
        command = [self._bin / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def url(self, name):
        return f"postgresql://tiercel:{self.password}@127.0.0.1:{self.port}/{name}"

    def new_database(self, name=None):
        name = name or f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self._folder)
