"""The parts of the check, in three calls of nine minutes each and in order of worth."""

from typing import NamedTuple

MINUTES_PER_CALL = 9


class Part(NamedTuple):
    name: str
    function: str  # as `module:name`; it takes the output folder, and yields entries for the report
    weight: float = 4  # its claim on the time that is left
    is_timed: bool = False  # it then has the machine to itself
    call: int = 1


MACHINE = Part("machine", "gpu_check.correctness:machine", weight=1)  # it is part of every call
PARTS = (
    MACHINE,
    Part("kernels", "gpu_check.correctness:kernels"),
    Part("bf16", "gpu_check.correctness:bf16"),
    Part("compiled", "gpu_check.correctness:compiled"),
    Part("dense", "gpu_check.speed:dense", is_timed=True),
    Part("dense_fp8", "gpu_check.speed:dense_fp8", is_timed=True),
    Part("fp8", "gpu_check.correctness:fp8", call=2),
    Part("engine", "gpu_check.correctness:engine", call=2),
    Part("moe", "gpu_check.speed:moe", is_timed=True, call=2),
    Part("moe_bf16", "gpu_check.speed:moe_bf16", is_timed=True, call=2),
    Part("moe_no_graphs", "gpu_check.speed:moe_no_graphs", is_timed=True, call=3),
    Part("hybrid", "gpu_check.speed:hybrid", is_timed=True, call=3),
    Part("fp32", "gpu_check.correctness:fp32", call=3),
    Part("fp16", "gpu_check.correctness:fp16", call=3),
    Part("layouts", "gpu_check.correctness:layouts", call=3),
    Part("exact", "gpu_check.speed:exact", is_timed=True, call=3),
    Part("paths", "gpu_check.speed:paths", weight=2.5, is_timed=True, call=3),
    Part("splits", "gpu_check.speed:splits", weight=2.5, is_timed=True, call=3),
    Part("transformers", "gpu_check.speed:transformers", weight=1.25, is_timed=True, call=3),
)
