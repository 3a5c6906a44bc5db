"""For the process from which CPU workers are forked: what each of them would spend a second on. It starts no thread."""

from importlib import import_module

from numba.core.registry import cpu_target

for _name in ("convolution", "cross_entropy", "geglu", "rglru"):
    import_module(f"tiercel.kernels.on_cpu.{_name}")
cpu_target.target_context.refresh()
