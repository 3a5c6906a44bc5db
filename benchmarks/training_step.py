"""Whole steps with AdamW.

Tiercel's figures come from the metrics of a real job, so it pays for Lightning, Megatron, the data and the event
log. transformers runs a bare loop. What is compared runs in fresh processes, in alternating rounds.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.machine import DEVICE, ON_GPU, THREADS, heading, in_fresh_process, product_rate, row
from benchmarks.peer import transformers_rates
from benchmarks.timed_job import first_steps
from tiercel import JobSpec
from tiercel.spec.costs import flops_per_token
from tiercel.spec.documents import apply_override
from tiercel.training.metrics import peak_memory_bytes

WIDTH, LAYERS, HEADS, VOCABULARY = (2048, 6, 16, 32_768) if ON_GPU else (256, 6, 4, 8192)
ROUNDS, WARMUP_STEPS, TIMED_STEPS = 3, 2, 10
EXPERTS = f"moe={{num_experts: 8, ffn_hidden_size: {3 * WIDTH // 2}}}"  # with top-2, the dense model's active FLOPs


class Shape(NamedTuple):
    batch: int
    time: int
    window: int


class Timing(NamedTuple):
    rates: list[float]  # tokens per second, of each timed step
    peak_bytes: int

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def memory(self) -> str:
        return f"{self.peak_bytes / 2**30:.1f} GiB"


SHORT, LONG = Shape(4, 512, 128), Shape(1, 2048, 256)


def spec_for(shape: Shape, *overrides: str) -> dict:
    model = {"num_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": HEADS, "vocab_size": VOCABULARY}
    spec = {
        "model": {**model, "window_size": shape.window},
        "precision": {"mode": 32},
        "batch": {"seq_length": shape.time, "micro_batch_size": shape.batch, "global_batch_size": shape.batch},
        "data": {"sources": ["text.txt"]},
        "train": {"max_steps": WARMUP_STEPS + TIMED_STEPS, "val_every": 0, "compile": False},
        "workers": {"cpus": THREADS},
    }
    for override in overrides:
        apply_override(spec, override)
    return spec


def time_tiercel(shape: Shape, *overrides: str, steps: int = TIMED_STEPS) -> Timing:
    with tempfile.TemporaryDirectory() as run_dir:
        curve = list(first_steps(spec_for(shape, *overrides), WARMUP_STEPS + steps, Path(run_dir)))
    return Timing([record["tokens_per_second"] for record in curve[WARMUP_STEPS:]], curve[-1]["peak_memory_bytes"])


def time_transformers(shape: Shape, *overrides: str, steps: int = TIMED_STEPS) -> Timing:
    rates = transformers_rates(JobSpec.parse(spec_for(shape, *overrides)).model, shape.batch, shape.time)
    return Timing(list(islice(rates, WARMUP_STEPS, WARMUP_STEPS + steps)), peak_memory_bytes(DEVICE))


def in_rounds(runs: dict[str, Callable[[], Timing]], rounds: int = ROUNDS) -> dict[str, Timing]:
    found = defaultdict(list)
    for _ in range(rounds):
        for name, run in runs.items():
            found[name].append(run())
    return {
        name: Timing([rate for timing in timings for rate in timing.rates], timings[-1].peak_bytes)
        for name, timings in found.items()
    }


def _flops(shape: Shape, *overrides: str) -> float:
    spec = JobSpec.parse(spec_for(shape, *overrides))
    return flops_per_token(spec.model, spec.moe, shape.time)


def beside_transformers() -> None:
    heading("Tokens, window", "Trainer", "Tokens/s", "Times transformers", "Of the product rate", "Peak memory")
    for shape in (SHORT, LONG):
        runs = (
            {"transformers": partial(in_fresh_process, time_transformers, shape)} if find_spec("transformers") else {}
        )
        runs["Tiercel"] = partial(time_tiercel, shape)
        runs["Tiercel, compiled"] = partial(time_tiercel, shape, "train.compile=true")
        found = in_rounds({**runs, "limit": lambda shape=shape: Timing([product_rate() / _flops(shape)], 0)})
        limit, theirs = found.pop("limit").rate, found.get("transformers")
        for name, timing in found.items():
            figures = (
                f"{timing.rate:,.0f}",
                theirs and f"{timing.rate / theirs.rate:.2f}",
                f"{timing.rate / limit:.0%}",
            )
            row(f"{shape.batch} x {shape.time:,}, {shape.window}", name, *figures, timing.memory)


def hybrid() -> None:
    """The Gated DeltaNet hybrid's compiled step, beside that of transformers' Qwen3.5."""
    heading("Tokens", "transformers, tokens/s", "Tiercel", "Times transformers", "Peak memory")
    keys = ("model.preset=hybrid-100m", "model.num_layers=8", "train.compile=true")
    for shape in (SHORT, LONG):
        theirs = partial(in_fresh_process, partial(time_transformers, shape, *keys, steps=5))
        theirs, ours = in_rounds({"theirs": theirs, "ours": partial(time_tiercel, shape, *keys, steps=5)}).values()
        rates = (f"{theirs.rate:,.0f}", f"{ours.rate:,.0f}", f"{ours.rate / theirs.rate:.2f}")
        row(f"{shape.batch} x {shape.time:,}", *rates, f"{theirs.memory}, {ours.memory}")


def variants() -> None:
    heading("4 x 512 tokens", "Dense, tokens/s", "8 experts, tokens/s", "Time of the MoE step", "Peak memory")
    modes = {"fp32": "precision=32", "bf16": "precision=bf16", "FP8": "precision={fp8: hybrid}"}
    for name, mode in modes.items():
        runs = {"dense": partial(time_tiercel, SHORT, mode), "experts": partial(time_tiercel, SHORT, mode, EXPERTS)}
        dense, experts = in_rounds(runs).values()
        rates = (f"{dense.rate:,.0f}", f"{experts.rate:,.0f}", f"{dense.rate / experts.rate:.2f}")
        row(name, *rates, f"{dense.memory}, {experts.memory}")


def _time_two_jobs() -> Timing:
    """What two workers could reach if they exchanged nothing, and neither waited for the other."""
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(partial(time_tiercel, SHORT), ["workers.cpus=1"] * 2)
    return Timing([sum(pair) for pair in zip(first.rates, second.rates, strict=True)], first.peak_bytes)


def scaling() -> None:
    heading("Run", "Tokens/s", "Ratio", "Peak memory")
    contexts = {f"A context of {time:,}": partial(time_tiercel, LONG._replace(time=time)) for time in (2048, 20_480)}
    workers = {
        "One worker with one core": partial(time_tiercel, SHORT, "workers.cpus=1"),
        "Two workers": partial(time_tiercel, SHORT, "workers={count: 2, cpus: 1}", "batch.global_batch_size=8"),
    }
    if not ON_GPU:
        workers["Two separate jobs at once"] = _time_two_jobs
    groups = [(contexts, 2), (workers, ROUNDS)]
    for runs, rounds in groups[: 1 if torch.cuda.device_count() == 1 else 2]:
        found = in_rounds(runs, rounds)
        first, *_ = found.values()
        for name, timing in found.items():
            row(name, f"{timing.rate:,.0f}", f"{timing.rate / first.rate:.2f}", timing.memory)


def exact() -> None:
    """What `train.exact` costs a step of four micro-batches on each worker."""
    heading("Workers", "Without, tokens/s", "With `train.exact`", "Time of its step")
    for workers in (2, 1)[torch.cuda.device_count() == 1 :]:
        keys = (f"workers={{count: {workers}, cpus: 1}}", f"batch.global_batch_size={4 * workers * SHORT.batch}")
        keys += ("precision=bf16",) if ON_GPU else ()
        runs = {
            value: partial(time_tiercel, SHORT, *keys, f"train.exact={value}", steps=5) for value in ("false", "true")
        }
        without, with_it = (timing.rate for timing in in_rounds(runs).values())
        row(workers, f"{without:,.0f}", f"{with_it:,.0f}", f"{without / with_it:.3f}")


def presets() -> None:
    """On one GPU, compiled, with 16 samples of 4,096 tokens in a step."""
    heading("Preset", "Precision", "Tokens/s", "Of the bf16 product rate", "Peak memory")
    limit, shape = product_rate(torch.bfloat16), Shape(1, 4096, 0)
    for preset in ("griffin-1.3b", "recurrentgemma-2b"):
        for mode in ("bf16", "{fp8: hybrid}"):
            keys = (
                f"model={{preset: {preset}}}",
                f"precision={mode}",
                "train.compile=true",
                "batch.global_batch_size=16",
            )
            timing = time_tiercel(shape, *keys)
            row(preset, mode, f"{timing.rate:,.0f}", f"{timing.rate * _flops(shape, *keys) / limit:.0%}", timing.memory)
