"""`python -m benchmarks.storage [PART...]`: the figures of docs/storage.md. It needs `minio` and `ss`."""

import os
import sys
import tempfile
from pathlib import Path

from tests.sealed_network import seal_network

if __name__ == "__main__":
    if not seal_network():
        raise SystemExit("storage clients run only in a sealed network, which needs root or user namespaces")
    from benchmarks.storage import channel, latency, long_runs

    parts = {"latency": latency.main, "long": long_runs.main, "channel": channel.main}
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TIERCEL_HOME"] = scratch
            parts[name](Path(scratch))
