import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tiercel.kernels import rglru_triton

pytestmark = pytest.mark.slow


def test_the_interpreter_gives_the_references_numbers():
    script = Path(__file__).with_name("triton_interpreted.py")
    output = subprocess.check_output([sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "1"})
    errors = json.loads(output)
    assert max(errors["torch.float32"]) < 2e-5, errors
    assert max(errors["torch.float16"]) < 4e-3, errors


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "kernel", [rglru_triton.forward_kernel, rglru_triton.backward_kernel], ids=lambda k: k.__name__
)
@pytest.mark.parametrize("ones", [(), ("time", "batch", "width")], ids=["general", "sizes of one"])
def test_the_kernels_compile(kernel, dtype, capability, ones, tmp_path, monkeypatch):
    """Triton compiles an argument that equals 1 as a constant."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {**rglru_triton.TILE, **dict.fromkeys(ones, 1)}
    types = {"rate": "*fp32", "d_rate": "*fp32", "opens": "*u8", "time": "i32", "batch": "i32", "width": "i32"}
    signature = {name: "constexpr" if name in constants else types.get(name, f"*{dtype}") for name in kernel.arg_names}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in compiled.asm["ptx"]
