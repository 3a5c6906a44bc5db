"""Parts that go wrong in each way, and the check's own command line over them."""

import os
import signal
import subprocess
import sys
import time

from gpu_check.__main__ import main
from gpu_check.entries import Checked, Planned, Skipped
from gpu_check.parts import Part


def sound(_):
    yield Checked("first", True, "fine")


def skipped(_):
    yield Skipped("it needs two GPUs")


def wrong(_):
    yield Checked("first", False, "off by one")
    yield Checked("second", True, "fine")


def silent(_):
    return []


def forgetful(_):
    yield Planned(["first", "second"])
    yield Checked("first", True, "fine")


def raises(out):
    yield from forgetful(out)
    raise ValueError("no such kernel")


def hangs(out):
    """With a child in its process group and one outside it. The first check's detail has all three ids."""
    children = [subprocess.Popen(["sleep", "600"], start_new_session=leaves) for leaves in (False, True)]
    yield Planned(["first", "second"])
    yield Checked("first", True, " ".join(map(str, [os.getpid(), *(child.pid for child in children)])))
    while not (out / "go on").exists():
        time.sleep(0.02)
    yield Checked("second", True, "fine")


def freezes(out):
    entries = hangs(out)
    yield from (next(entries), next(entries))
    os.killpg(os.getpid(), signal.SIGSTOP)


def wrong_kernel(out):
    from gpu_check.correctness import kernels
    from tiercel.kernels import checks

    right = checks.convolution
    checks.convolution = lambda *inputs, positions: right(*inputs, positions + 1)  # reaches into the last document
    return kernels(out)


if __name__ == "__main__":
    functions = (hangs, freezes, raises, wrong, silent, forgetful, wrong_kernel, skipped, sound)
    names = [function.__name__ for function in functions]
    sys.exit(main([Part(name, f"tests.gpu_check.odd_parts:{name}", is_timed=True) for name in names]))
