"""What the plan assumes of a worker's hardware. The GPUs' peaks are those of NVIDIA's data sheets, without sparsity."""

from typing import Literal, NamedTuple

from tiercel.ray_cluster.capacity import Capacity

GpuName = Literal["a100", "a100-40g", "b200", "h100", "h200", "l40s"]

PRODUCTS_REACH, COPIES_REACH, FP8_GAIN = 0.65, 0.75, 1.3  # shares of the peaks; times in the layers' products


class Hardware(NamedTuple):
    name: str
    memory_gib: float  # that CUDA can use
    half_flops: float  # per second
    fp32_flops: float
    bandwidth: float  # of its memory, in bytes per second
    link: float  # to another worker of its node, one way
    network: float  # to another node
    has_fp8: bool = True
    layer_s: float = 3e-4  # that the host needs for a layer's two passes
    step_s: float = 5e-3  # and once in a step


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
    """Only its proportions count, as a measured job gives the scale. `benchmarks.plans` checks them."""
    cores = max(1.0, threads)
    return Hardware("cpu", 0, 70e9 * cores, 70e9 * cores, 5e9 * cores, 1e9, 1e9, False, 2e-3, 4e-3)


def gpu_named(device: str) -> Hardware | None:
    """From a name such as "NVIDIA H100 80GB HBM3"."""
    name = next((name for name in GPUS if name in device.lower()), "")
    return GPUS.get("a100-40g" if name == "a100" and "40G" in device else name)


def gpu_of(capacity: Capacity | None) -> Hardware | None:
    """Where all of a cluster's GPUs are of one kind that is known here."""
    nodes = [node for node in (*capacity.nodes, *capacity.at_most) if node.get("GPU")] if capacity else []
    kinds = {next((own for ray, own in _RAY_NAMES.items() if f"accelerator_type:{ray}" in node), "") for node in nodes}
    return GPUS.get(kinds.pop()) if len(kinds) == 1 else None
