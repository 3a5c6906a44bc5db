import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.triton_builds import CASES, builds

pytestmark = [pytest.mark.slow, pytest.mark.integration]

SMALLEST_SHARED_MEMORY = 99 * 1024  # sm_86 and sm_89


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def test_the_interpreter_gives_the_references_numbers():
    script = Path(__file__).with_name("triton_interpreted.py")
    errors = json.loads(subprocess.check_output([sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "1"}))
    assert len(errors) == 14
    assert not {name: found for name, found in errors.items() if max(found) > (2e-5 if "32" in name else 4e-3)}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_build_for_an_h100_without_spills(name):
    found = builds(*CASES[name], torch.bfloat16, 90)
    assert len(found) >= 2
    assert not [build for build in found if build.spilled_bytes]
    assert {build.mma for build in found} == {"wgmma" if "Attention" in name else ""}


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "capability"), [(torch.float16, 80), (torch.bfloat16, 89)])
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_fit_smaller_gpus(name, dtype, capability):
    capability = max(capability, 89) if "FP8" in name else capability
    assert max(build.shared_bytes for build in builds(*CASES[name], dtype, capability)) <= SMALLEST_SHARED_MEMORY


@pytest.mark.thorough
@pytest.mark.parametrize("name", list(CASES)[:5])
def test_the_kernels_build_with_sizes_of_one(name):
    """Triton compiles an argument that equals 1 as a constant."""
    run, shape = CASES[name]
    assert len(builds(run, (1,) * len(shape), torch.float16 if "Attention" in name else torch.float32, 90)) >= 2
