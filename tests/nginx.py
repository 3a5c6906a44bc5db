"""A real nginx, with nothing but its defaults."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.postgres import free_port
from tests.support import require, wait_for


@contextmanager
def nginx(upstream):
    """Gives its URL."""
    require(shutil.which("nginx"), "nginx is not installed")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        server = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}"
        alone = "daemon off; master_process off; pid pid; events {}"
        Path(folder, "nginx.conf").write_text(f"{alone} http {{ access_log off; {paths} {server} }}")
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "errors"]) as process:
            try:
                wait_for(lambda: _listens(port), "nginx", 20)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
