"""`python -m benchmarks.releases [PART...]`: today's code beside the first release, which is unpacked from git."""

import sys
import tempfile
from pathlib import Path

from tests.sealed_network import seal_network

if __name__ == "__main__":
    if not seal_network():  # before any thread has started
        raise SystemExit("Ray runs only in a sealed network, which needs root or user namespaces")
    from benchmarks.machine import hardware
    from benchmarks.releases import starts, steps
    from tests.support import ROOT, first_release

    parts = {"compiled": steps.compiled, "others": steps.others, "posted": starts.posted, "elastic": starts.elastic}
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    print(hardware())
    with tempfile.TemporaryDirectory() as old:
        versions = {"today": f"{ROOT}/workers:{ROOT}/service", "first": first_release(old)}
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as scratch:
                parts[name](versions, Path(scratch))
