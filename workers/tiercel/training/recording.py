"""A step's line in the event log."""

import resource
import time
from typing import Any

import torch
import torch.distributed as dist

from tiercel.runs.events import Record
from tiercel.spec.costs import flops_per_token
from tiercel.spec.job import JobSpec

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that is part of the device's name counts.
_BF16_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
}


def peak_flops(device: torch.device, precision_mode: str) -> float | None:
    if device.type != "cuda" or precision_mode == "32":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for model, peak in _BF16_PEAKS.items() if model in name), None)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Stopwatch:
    """Throughput from one step's end to the next, leaving out validation and saving."""

    def __init__(self, spec: JobSpec, device: torch.device) -> None:
        self._flops_per_token = flops_per_token(spec.model, spec.moe, spec.batch.seq_length)
        self._peak = peak_flops(device, spec.precision.mode)
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()

    def read(self, tokens: int) -> Record:
        rate = tokens / (time.perf_counter() - self._started)
        mfu = self._peak and rate * self._flops_per_token / (self._peak * dist.get_world_size())
        return {"tokens_per_second": rate, "mfu": mfu}


def step_record(step: int, attempt: int, outputs: dict[str, Any], spec: JobSpec) -> Record:
    return {
        "step": step,
        "attempt": attempt,
        "time": time.time(),
        "workers": dist.get_world_size(),
        "global_batch_size": outputs["global_batch_size"],
        "consumed_samples": outputs["consumed_samples"],
        "consumed_tokens": outputs["consumed_samples"] * spec.batch.seq_length,
        "loss": outputs["loss"].item(),
        "lr": outputs["lr"],
        "grad_norm": outputs["grad_norm"],
        "skipped": outputs["skipped"],
        **({"loss_scale": outputs["loss_scale"]} if spec.precision.mode == "16-mixed" else {}),
        **(outputs["routing"].metrics() if outputs["routing"] else {}),
    }
