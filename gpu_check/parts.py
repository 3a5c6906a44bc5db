"""The parts of the check, in order of worth."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    function: str  # as `module:name`; it takes the output folder, and yields entries for the report
    weight: float = 4  # its claim on the time that is left
    is_timed: bool = False  # it then has the machine to itself


MACHINE = Part("machine", "gpu_check.correctness:machine", weight=1)
PARTS = (
    MACHINE,
    Part("kernels", "gpu_check.correctness:kernels"),
    Part("bf16", "gpu_check.correctness:bf16"),
    Part("compiled", "gpu_check.correctness:compiled"),
    Part("fp32", "gpu_check.correctness:fp32"),
    Part("fp16", "gpu_check.correctness:fp16"),
    Part("fp8", "gpu_check.correctness:fp8"),
    Part("engine", "gpu_check.correctness:engine"),
    Part("layouts", "gpu_check.correctness:layouts"),
    Part("dense", "gpu_check.speed:dense", weight=3, is_timed=True),
    Part("moe", "gpu_check.speed:moe", weight=2.5, is_timed=True),
    Part("paths", "gpu_check.speed:paths", weight=2.5, is_timed=True),
    Part("splits", "gpu_check.speed:splits", weight=2.5, is_timed=True),
    Part("transformers", "gpu_check.speed:transformers", weight=1.25, is_timed=True),
)
