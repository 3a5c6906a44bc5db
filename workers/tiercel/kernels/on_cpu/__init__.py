"""Kernels for CPUs, compiled by Numba."""

import numba
from numba.core.codegen import get_host_cpu_features

# On Intel's processors LLVM uses half of AVX-512's width. All of it is much faster here, and gives the same bits.
if numba.config.CPU_FEATURES is None:
    _features = get_host_cpu_features()
    if "+avx512f" in _features:
        numba.config.CPU_FEATURES = f"{_features},-prefer-256-bit"
