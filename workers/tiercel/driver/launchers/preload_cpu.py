"""Prepares the process from which `--no-ray` forks its CPU workers. Importing this starts no thread."""

import os
from importlib import import_module

from numba.core.registry import cpu_target

from tiercel.driver.launchers.preload import import_worker

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # megatron-core starts CUDA on import where it can, which no fork survives
import_worker(with_engine=False)
for _name in ("convolution", "cross_entropy", "gated_delta", "glu", "reproducible", "rglru"):
    import_module(f"tiercel.kernels.on_cpu.{_name}")
cpu_target.target_context.refresh()
