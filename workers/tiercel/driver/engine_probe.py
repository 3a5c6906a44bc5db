"""Tells a driver, which imports no torch, whether `fp8_backend: auto` can take Transformer Engine."""

import subprocess
import sys

from tiercel.adapters.megatron_import import try_importing_engine
from tiercel.errors import SpecError
from tiercel.spec.fp8 import check_without_engine
from tiercel.spec.job import JobSpec
from tiercel.spec.precision import engine_is_installed


def engine_is_usable(spec: JobSpec) -> bool:
    """Tell whether Transformer Engine imports, by trying in another process.

    Only a spec that needs it asks, so if it is installed and does not import, refuse the spec with its error.
    """
    if not engine_is_installed():
        return False
    probe = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if probe.returncode == 0:
        return True
    why = probe.stdout.strip().rpartition("\n")[2] or f"importing it ends Python with status {probe.returncode}"
    raise SpecError(
        found for phase in spec.phase_schedule.phases for found in check_without_engine(phase.spec.precision, why)
    )


if __name__ == "__main__":
    if error := try_importing_engine():
        print(error)
        sys.exit(1)
