"""A step's line in the event log."""

import resource
import time

import torch
import torch.distributed as dist

from tiercel.data.steps import Step
from tiercel.runs.events import Record
from tiercel.spec.costs import flops_per_token
from tiercel.spec.course import Phase
from tiercel.spec.job import JobSpec
from tiercel.training.batches import StepBatch
from tiercel.training.module import StepResult

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that is part of the device's name counts.
_BF16_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "L40S": 362e12,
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
        self._peak = None if dist.get_rank() else peak_flops(device, spec.precision.mode)  # only its record counts
        self._flops_per_token = flops_per_token(spec.model, spec.moe, spec.batch.seq_length) if self._peak else 0
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()

    def read(self, batch: StepBatch) -> Record:
        rate = batch.step.size * batch.seq_len / (time.perf_counter() - self._started)
        mfu = self._peak and rate * self._flops_per_token / (self._peak * dist.get_world_size())
        return {"tokens_per_second": rate, "mfu": mfu}


def step_record(step: int, attempt: int, samples: Step, result: StepResult, phase: Phase) -> Record:
    consumed, update = samples.first + samples.size, result.update
    loss, tokens = result.totals.tolist()
    return {
        "step": step,
        "attempt": attempt,
        "time": time.time(),
        "phase": phase.label,
        "workers": dist.get_world_size(),
        "global_batch_size": samples.size,
        "consumed_samples": consumed,
        "consumed_tokens": phase.after(step).tokens,
        "loss": loss / tokens,
        "loss_tokens": int(tokens),
        "lr": result.lr,
        "grad_norm": update.grad_norm,
        "skipped": update.skipped,
        **({"loss_scale": update.loss_scale} if phase.spec.precision.mode == "16-mixed" else {}),
        **(result.routing.metrics() if result.routing else {}),
    }
