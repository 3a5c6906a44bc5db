"""What the plan assumes of a worker's hardware. The GPUs' peaks are those of NVIDIA's data sheets, without sparsity."""

from typing import Literal, NamedTuple

from tiercel.ray_cluster.capacity import Capacity

GpuName = Literal["a100", "a100-40g", "b200", "h100", "h200", "l40s"]

MATMUL_EFFICIENCY = 0.65  # the share of the peak FLOPS that matmuls reach
BANDWIDTH_EFFICIENCY = 0.75  # the share of their peaks that memory and links reach
FP8_SPEEDUP = 1.3  # of the layers' matmuls


class Hardware(NamedTuple):
    """One worker's memory, peak speeds and host overheads."""

    name: str
    memory_gib: float  # that CUDA can use
    half_flops: float  # per second, in bf16 or fp16
    fp32_flops: float
    bandwidth: float  # of its memory, in bytes per second
    link: float  # bytes per second to another worker of its node, one way
    network: float  # bytes per second to another node
    has_fp8: bool = True
    layer_s: float = 3.4e-3  # host time to launch a dense layer's two passes, by `benchmarks.host_time`
    step_s: float = 5e-3  # host time once in each step


GPUS: dict[str, Hardware] = {
    gpu.name: gpu
    for gpu in (
        Hardware("a100", 79, 312e12, 19.5e12, 2039e9, 300e9, 25e9, has_fp8=False),
        Hardware("a100-40g", 39, 312e12, 19.5e12, 1555e9, 300e9, 25e9, has_fp8=False),
        Hardware("b200", 179, 2250e12, 75e12, 8000e9, 900e9, 50e9),
        Hardware("h100", 79, 989e12, 67e12, 3350e9, 450e9, 50e9),
        Hardware("h200", 139, 989e12, 67e12, 4800e9, 450e9, 50e9),
        Hardware("l40s", 44, 362e12, 91.6e12, 864e9, 32e9, 25e9),
    )
}
_RAY_NAMES = {
    "A100-80G": "a100",
    "A100-40G": "a100-40g",
    "B200": "b200",
    "H100": "h100",
    "H200": "h200",
    "L40S": "l40s",
}


def cpu(threads: float) -> Hardware:
    """Describe a CPU worker. A measured job sets the scale, and `benchmarks.plans` checks the ratios."""
    cores = max(1.0, threads)
    return Hardware(
        "cpu",
        memory_gib=0,
        half_flops=70e9 * cores,
        fp32_flops=70e9 * cores,
        bandwidth=5e9 * cores,
        link=1e9,
        network=1e9,
        has_fp8=False,
        layer_s=2e-3,
        step_s=4e-3,
    )


def gpu_named(device: str) -> Hardware | None:
    """Look a GPU up by a device name such as "NVIDIA H100 80GB HBM3"."""
    name = next((name for name in GPUS if name in device.lower()), "")
    return GPUS.get("a100-40g" if name == "a100" and "40G" in device else name)


def cluster_gpu(capacity: Capacity | None) -> Hardware | None:
    """Give a cluster's kind of GPU, if all its GPUs are of one known kind."""
    if not capacity:
        return None
    kinds = set()
    for node in (*capacity.nodes, *capacity.at_most):
        if node.get("GPU"):
            names = (name for ray_name, name in _RAY_NAMES.items() if f"accelerator_type:{ray_name}" in node)
            kinds.add(next(names, ""))
    return GPUS.get(kinds.pop()) if len(kinds) == 1 else None
