"""`python -m benchmarks.releases [PART...]`: today's code beside the first release, which is unpacked from git."""

import sys
import tempfile
from pathlib import Path

from benchmarks.machine import hardware
from benchmarks.releases import steps
from tests.support import ROOT, first_release

if __name__ == "__main__":
    parts = {"compiled": steps.compiled, "others": steps.others}
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    print(hardware())
    with tempfile.TemporaryDirectory() as old:
        versions = {"today": f"{ROOT}/workers:{ROOT}/service", "first": first_release(old)}
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as scratch:
                parts[name](versions, Path(scratch))
