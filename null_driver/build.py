"""Compiles the null driver against the headers of this Python's CUDA wheels."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_SOURCES = Path(__file__).parent / "src"
_FOLDER = Path(sys.prefix, "null-driver")
_WHEELS = Path(sysconfig.get_path("purelib"), "nvidia")
_DRIVER, _RUNTIME = "libcuda.so.1", "libcudart.so.13"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")

_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_v2.h", "cublasLt.h", "cudnn.h", "nccl.h")
_STATUS_TYPES = ("CUresult", "cudaError_t", "cublasStatus_t", "cudnnStatus_t", "ncclResult_t")
_DECLARATION = re.compile(rf"\b(?:{'|'.join(_STATUS_TYPES)})\s+((?:cu|nccl)\w+)\s*\(")
_LEFT_TO_THE_REAL_LIBRARY = re.compile(r"Get(Version|Property)")  # these need no device
_MATMUL = re.compile(r"cublas(LtMatmul|\w*(?i:gemm|gemv)\w*)")


def _include_flags() -> list[str]:
    """The wheels' headers come first. They lack nvcc's own, which the CUDA toolkit has."""
    wheels = sorted(_WHEELS.glob("*/include"))
    if not wheels:
        raise SystemExit(f"error: {sys.executable} has no CUDA build of torch; `make cuda-venv` makes one that does")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    return [f"-isystem{folder}" for folder in (*wheels, toolkit)]


def _default_entry_points(flags: list[str]) -> str:
    """Give C source with a weak definition of every function that the headers declare.

    Each returns success, and a matmul is also logged. A symbol that the installed libraries lack stays undefined.
    """
    includes = "".join(f"#include <{header}>\n" for header in _HEADERS)
    declared = subprocess.check_output(["gcc", "-E", "-P", *flags, "-xc", "-"], input=includes, text=True)
    lines = ['#include "null_driver.h"']
    for name in sorted(set(_DECLARATION.findall(declared))):
        if not _LEFT_TO_THE_REAL_LIBRARY.search(name):
            action = 'log_call("launch\\tmatmul\\n")' if _MATMUL.fullmatch(name) else ""
            lines.append(f"__attribute__((weak)) int {name}(void) ANSWER({action})")
    return "\n".join(lines)


def _build_runtime_alias() -> None:
    """Make a library with the CUDA runtime's name, whose symbols are the null driver's and else the real runtime's.

    Preloading does not reach a caller that opens the runtime by name, as cuDNN's front end does.
    """
    empty = ["gcc", "-shared", "-xc", os.devnull, "-xnone"]
    # The linker records a dependency by its soname, which here would be the alias's own. This one's is a path.
    real, by_path = next(_WHEELS.glob(f"*/lib/{_RUNTIME}")), _FOLDER / "real-runtime.so"
    subprocess.run([*empty, f"-Wl,-soname,{real}", "-o", by_path], check=True)
    (versions := _FOLDER / "versions").write_text(f"{_RUNTIME} {{}};\n")
    linker = f"-Wl,-soname,{_RUNTIME},--version-script={versions},--no-as-needed"
    subprocess.run([*empty, linker, _FOLDER / _DRIVER, by_path, "-o", _FOLDER / _RUNTIME], check=True)


def build() -> list[Path]:
    """Compile the driver unless it is up to date, and give the libraries to preload."""
    driver, runtime = _FOLDER / _DRIVER, _FOLDER / _RUNTIME
    newest_source = max(file.stat().st_mtime for file in (*_SOURCES.iterdir(), Path(__file__)))
    if runtime.exists() and runtime.stat().st_mtime > newest_source:
        return [driver, runtime]
    flags, defaults = _include_flags(), _FOLDER / "defaults.c"
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir()
    defaults.write_text(_default_entry_points(flags))
    options = ["-std=gnu11", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{_DRIVER}", f"-I{_SOURCES}"]
    subprocess.run(["gcc", *options, *flags, *sorted(_SOURCES.glob("*.c")), defaults, "-o", driver], check=True)
    for name in _OTHER_NAMES:
        (_FOLDER / name).symlink_to(_DRIVER)
    _build_runtime_alias()
    return [driver, runtime]
