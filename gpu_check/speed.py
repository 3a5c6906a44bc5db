"""The parts that are timed."""

import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.peer import transformers_rates
from benchmarks.timed_job import first_steps
from gpu_check.entries import NO_FP8, Checked, Entry, Measured, Planned, Skipped
from gpu_check.shapes import Document, dense_job, hybrid_job, moe_job, resolved
from gpu_check.traces import summarize
from tiercel.doctor.checkup import fp8_choices
from tiercel.plan.memory import worker_memory
from tiercel.runs.events import Record
from tiercel.spec.costs import count_parameters, flops_per_token
from tiercel.spec.documents import merge_overrides
from tiercel.spec.job import JobSpec

_WARMUP_STEPS, _TIMED_STEPS = 2, 5
_EXACT_TIMED_STEPS = 3  # of four micro-batches each
_PEER_TIMED_STEPS = 2  # after one to warm up; its recurrence is a loop in Python, so a step takes seconds


def dense(out: Path) -> Iterator[Entry]:
    return _timed(dense_job(on_gpu=ON_GPU), out / "dense-trace.json.gz")


def dense_fp8(out: Path) -> Iterable[Entry]:
    if not fp8_choices():
        return [Skipped(NO_FP8)]
    return _timed(dense_job(on_gpu=ON_GPU, fp8=True), out / "dense-fp8-trace.json.gz")


def hybrid(out: Path) -> Iterator[Entry]:
    return _timed(hybrid_job(on_gpu=ON_GPU), out / "hybrid-trace.json.gz")


def _timed_moe(trace: Path, *, fp8: bool, cuda_graphs: bool = True) -> Iterator[Entry]:
    memory = torch.cuda.get_device_properties(DEVICE).total_memory if ON_GPU else 0
    document, differences = moe_job(torch.cuda.device_count(), memory, fp8=fp8)
    if not cuda_graphs:
        document["train"] = document["train"] | {"cuda_graphs": False}
    return _timed(document, trace, unlike_the_example=differences)


def moe(out: Path) -> Iterable[Entry]:
    return _timed_moe(out / "moe-trace.json.gz", fp8=True) if fp8_choices() else [Skipped(NO_FP8)]


def moe_bf16(out: Path) -> Iterator[Entry]:
    return _timed_moe(out / "moe-bf16-trace.json.gz", fp8=False)


def moe_no_graphs(out: Path) -> Iterator[Entry]:
    return _timed_moe(out / "moe-no-graphs-trace.json.gz", fp8=False, cuda_graphs=False)


def paths(_: Path) -> Iterator[Entry]:
    from benchmarks.paths import paths  # the other parts need not wait for Megatron

    yield Planned(list(found := paths()))
    for name, measure in found.items():
        new, old = measure()
        yield Measured(name, {"ms": round(1e3 * new, 3), "ms_of_the_path_that_it_replaced": round(1e3 * old, 3)})


def splits(_: Path) -> Iterator[Entry]:
    """The dense job on two GPUs, not compiled, which would take most of the time."""
    if torch.cuda.device_count() == 1:
        yield Skipped("it needs two GPUs")
        return
    layouts = {"pipeline": {"pipeline": 2, "interleave": 1}, "interleaved": {"pipeline": 2, "interleave": 2}}
    yield Planned(list(layouts := layouts | {"context": {"context": 2}}))
    for name, parallel in layouts.items():
        changes = {"parallel": parallel, "workers.count": 2, "train.compile": False}
        merge_overrides(document := dense_job(on_gpu=ON_GPU), changes | ({} if ON_GPU else {"model.num_layers": 4}))
        with tempfile.TemporaryDirectory() as run_dir:
            curve = list(first_steps(document, _WARMUP_STEPS + _TIMED_STEPS, Path(run_dir)))
        yield Measured(name, _speed(resolved(document), curve))


def exact(_: Path) -> Iterator[Entry]:
    """Time the dense job with and without `train.exact`, on up to two GPUs with four micro-batches each."""
    workers, curves = min(2, torch.cuda.device_count() or 2), {}
    runs = {"plain": (False, workers), "exact": (True, workers), "exact on one worker": (True, 1)}
    runs = dict(list(runs.items())[: workers + 1])
    yield Planned([*runs, *["the same bits"] * (workers > 1)])
    for name, (is_exact, count) in runs.items():
        document = dense_job(on_gpu=ON_GPU)
        size = 4 * workers * resolved(document).batch.micro_batch_size
        changes = {"batch.global_batch_size": size, "workers.count": count}
        merge_overrides(document, changes | {"train": {"exact": is_exact, "compile": False}})
        with tempfile.TemporaryDirectory() as run_dir:
            curves[name] = list(first_steps(document, _WARMUP_STEPS + _EXACT_TIMED_STEPS, Path(run_dir)))
        yield Measured(name, _speed(resolved(document), curves[name]))
    if workers > 1:
        two, one = ([record.get("grad_hash") for record in curves[name]] for name in ("exact", "exact on one worker"))
        yield Checked("the same bits", two == one and all(one), f"gradients' hashes {two} and {one}")


def _timed(document: Document, trace: Path, **remarks: str) -> Iterator[Entry]:
    """The profiled step comes last, so that the figures survive a profiler that fails."""
    spec, started, steps = resolved(document), time.time(), _WARMUP_STEPS + _TIMED_STEPS
    trace.unlink(missing_ok=True)
    yield Planned(["speed", "the loss falls", "profile"])
    yield Measured("job", {**_describe(spec), **remarks, **_for_plans(spec)})
    with tempfile.TemporaryDirectory() as run_dir:
        profiled = {**document, "train": {**document["train"], "profile_steps": [steps + 1]}}
        curve = []
        for record in first_steps(profiled, steps + 1, Path(run_dir)):
            print(f"step {record['step']}: loss {record['loss']}, {record['tokens_per_second']:.0f} tokens/s")
            curve.append(record)
            if len(curve) == steps:
                wait = round(curve[0]["time"] - started)
                yield Measured("speed", {**_speed(spec, curve), "first_step_after_s": wait})
                yield _loss_falls(curve)
        shutil.copy(next(Path(run_dir, "profiles").glob("*-rank-0.json.gz")), trace)
    yield Measured("profile", summarize(trace, on_gpu=ON_GPU))


def _describe(spec: JobSpec) -> dict[str, Any]:
    return {
        "model": spec.model.preset if ON_GPU else f"{spec.model.preset} made small",
        "layers": spec.model.num_layers,
        "parameters": count_parameters(spec.model, spec.moe),
        "precision": spec.precision.describe(on_gpus=ON_GPU),
        "compiled": spec.train.compile,
        "workers": spec.workers.count,
        "micro_batch": f"{spec.batch.micro_batch_size} x {spec.batch.seq_length}",
        "tokens_per_step": spec.batch.global_batch_size * spec.batch.seq_length,
    }


def _for_plans(spec: JobSpec) -> dict[str, Any]:
    """`tiercel plan --measured` reads these. The data's paths are left out."""
    keys = spec.model_dump(mode="json")
    keys["data"]["sources"] = []
    return {"device": torch.cuda.get_device_name(DEVICE) if ON_GPU else "cpu", "spec": keys}


def _figures(spec: JobSpec, rates: list[float], mfu: float | None, peak_bytes: int) -> dict[str, Any]:
    """MFU is None where the device's peak is not known. A rehearsal's memory is that of the whole process."""
    flops = flops_per_token(spec.model, spec.moe, spec.batch.seq_length)
    micro_batch_tokens = spec.batch.micro_batch_size * spec.batch.seq_length
    replicas = spec.workers.fewest // spec.parallel.replica_size
    return {
        "tokens_per_second": round(median(rates)),
        "ms_per_micro_batch": round(1e3 * micro_batch_tokens * replicas / median(rates), 1),
        "of_each_step": [round(rate) for rate in rates],
        "tflops_per_worker": round(median(rates) * flops / spec.workers.fewest / 1e12, 4),
        "mfu": mfu and round(mfu, 4),
        "peak_memory_gib": round(peak_bytes / 2**30, 3),
    }


def _speed(spec: JobSpec, curve: list[Record]) -> dict[str, Any]:
    timed = curve[_WARMUP_STEPS:]
    rates, mfu = [r["tokens_per_second"] for r in timed], timed[0]["mfu"] and median(r["mfu"] for r in timed)
    planned = worker_memory(spec, spec.workers.fewest).total
    return {**_figures(spec, rates, mfu, curve[-1]["peak_memory_bytes"]), "plan_memory_gib": round(planned / 2**30, 3)}


def _loss_falls(curve: list[Record]) -> Checked:
    losses = [record["loss"] and round(record["loss"], 3) for record in curve]
    skipped = sum(record["skipped"] for record in curve)
    falls = None not in losses and not skipped and min(losses[_WARMUP_STEPS:]) < losses[0]
    return Checked("the loss falls", falls, f"losses {losses}; {skipped} steps skipped")


def transformers(_: Path) -> Iterator[Entry]:
    """The dense job's model and length, one sample at a time, as it holds all its logits and activations."""
    from tiercel.training.metrics import peak_flops, peak_memory_bytes  # the other parts need not wait for Megatron

    merge_overrides(document := dense_job(on_gpu=ON_GPU), {"batch.micro_batch_size": 1})
    spec, rates = resolved(document), []
    length, peak = spec.batch.seq_length, peak_flops(DEVICE, spec.precision.mode)
    yield Planned(["speed"])
    unlike = {"compiled": False, "tokens_per_step": length}
    yield Measured("job", {**_describe(spec), **unlike, "precision": "bf16 autocast" if ON_GPU else "fp32"})
    for rate in islice(transformers_rates(spec.model, 1, length, bf16=ON_GPU), 1, 1 + _PEER_TIMED_STEPS):
        rates.append(rate)
        mfu = peak and median(rates) * flops_per_token(spec.model, None, length) / peak
        yield Measured("speed", _figures(spec, rates, mfu, peak_memory_bytes(DEVICE)))
