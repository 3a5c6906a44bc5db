"""`tiercel plan`."""

import gc
import json
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tiercel.errors import InputError
from tiercel.plan.hardware import GpuName
from tiercel_service.cli.common import (
    AsJson,
    Overrides,
    SpecFile,
    connected,
    duration_in_words,
    is_run_folder,
    one_line,
    print_rows,
    size_in_words,
)
from tiercel_service.cli.phases import phase_lines

if TYPE_CHECKING:
    from tiercel.plan.measured import Measurement
    from tiercel.plan.plan import Plan
    from tiercel.ray_cluster.capacity import Capacity

_SHOWN = 8  # entries of a list


def _this_machine() -> "Capacity":
    from tiercel.data.cgroup_limits import usable_cpus, usable_memory
    from tiercel.ray_cluster.capacity import Capacity

    node = {"CPU": float(usable_cpus()), "memory": float(usable_memory())}
    if shutil.which("nvidia-smi"):  # torch would take seconds to import
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        sizes = [
            int(word) for word in subprocess.run(query, capture_output=True, text=True).stdout.split() if word.isdigit()
        ]
        node.update({"GPU": len(sizes), "gpu_memory": min(sizes) * 2**20} if sizes else {})
    return Capacity([node], [node])


def _measurements(name: str) -> "Sequence[Measurement]":
    from tiercel.plan.measured import STEPS_READ, from_records, read_measurements
    from tiercel.spec.job import JobSpec

    if is_run_folder(name):
        return read_measurements(name)
    with connected() as client:
        job = client.job(name)
        records = [dict(record) for record in client.metrics(name, from_step=max(1, job["step"] - STEPS_READ))]
    if not (found := from_records(name, JobSpec.restore(job["spec"]), records)):
        raise InputError(f"--measured {name}: it has too few timed steps to tell a speed; name another")
    return [found]


def plan(
    spec_file: SpecFile,
    overrides: Overrides = None,
    gpu_memory_gib: Annotated[
        float | None, typer.Option(min=0.001, help="Plan for such GPUs, not this machine.")
    ] = None,
    as_json: AsJson = False,
    gpu: Annotated[GpuName | None, typer.Option(help="Give time and layouts on these.", case_sensitive=False)] = None,
    gpus: Annotated[int | None, typer.Option(min=1, max=2**20, help="How many. By default workers.count.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="By default 8.")] = None,
    price: Annotated[float | None, typer.Option(min=0, max=10**9, help="Of a worker for an hour.")] = None,
    measured: Annotated[
        str | None, typer.Option(metavar="RUN", help="Take the speed of a job, a run folder or a GPU check's report.")
    ] = None,
) -> None:
    """Show what a job would do, need and cost, without running it."""
    gc.disable()  # collections during the imports would be a tenth of this short command's time
    from tiercel.plan.forecast import PlanOptions
    from tiercel.plan.plan import make_plan
    from tiercel.resolving.paths import read_document
    from tiercel.resolving.validation import validate_spec

    document = read_document(spec_file, overrides or ())
    spec = validate_spec(document, has_engine=True if gpu or gpu_memory_gib else None, needs_corpus=False)
    question = PlanOptions(gpu, gpus, gpus_per_node, price, _measurements(measured) if measured else (), bool(measured))
    made = make_plan(spec, _this_machine(), int(gpu_memory_gib * 2**30) if gpu_memory_gib else None, question)
    if as_json:
        print(json.dumps(asdict(made)))
    else:
        _print(made)


def _some(entries: list[str]) -> str:
    return ", ".join(entries if len(entries) <= _SHOWN else [*entries[: _SHOWN - 2], "...", entries[-1]])


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _span(ends: tuple[float, float], in_words: Callable[[float], str]) -> str:
    return " to ".join(map(in_words, ends))


def _print_layouts(made: "Plan") -> None:
    rows = [
        [
            "",
            _span(each.forecast.seconds, duration_in_words),
            each.forecast.cost and _span(each.forecast.cost, _amount),
            size_in_words(each.memory),
            each.arguments or "as it is",
        ]
        for each in made.layouts
    ]
    if rows:
        print("layouts that fit, fastest first:")
        print_rows(rows)


def _print(made: "Plan") -> None:
    active = f", {made.active_parameters:,} active" if made.active_parameters != made.parameters else ""
    memory, peak = asdict(made.memory), max(made.learning_rate, key=lambda rate: rate.lr)
    rows = [
        ["parameters", f"{made.parameters:,}{active}"],
        ["length", f"{made.total_steps:,} steps, {made.total_samples:,} samples, {made.total_tokens:,} tokens"],
        ["compute", f"{made.flops:.3g} FLOPs on {made.accelerator.upper()}s, in {made.precision}"],
        [
            "batch size",
            _some([f"{stage.global_batch_size} from step {stage.from_step:,}" for stage in made.batch_stages]),
        ],
        ["learning rate", f"{peak.lr:.3g} at step {peak.step:,}, ending at {made.learning_rate[-1].lr:.3g}"],
    ]
    for source in (source for source in made.sources if not source.missing):
        about = "about " * source.estimated
        rows.append(
            ["source", f"{source.path}: {about}{source.tokens:,} tokens, {about}{source.epochs or 0:.3g} epochs"]
        )
    if made.counted < 1:
        padding = sum(s.share * s.padding * phase.tokens for phase in made.phases for s in phase.sources)
        rows.append(["in the loss", f"{made.counted:.1%} of the tokens; {padding / made.total_tokens:.1%} are padding"])
    total, save_buffer = size_in_words(memory.pop("total")), size_in_words(memory.pop("save_buffer"))
    rows += [
        [
            "memory per worker",
            f"{total}: " + ", ".join(f"{part} {size_in_words(count)}" for part, count in memory.items()),
        ],
        ["checkpoint", f"{size_in_words(made.checkpoint_bytes)}; a worker copies {save_buffer} to host memory to save"],
        ["storage", f"up to {made.most_checkpoints:,} checkpoints, {size_in_words(made.storage_bytes)}"],
        *[["milestones", _some([f"{each.step:,} ({each.reason})" for each in made.milestones])]]
        * bool(made.milestones),
        ["no worker idles at", _some([str(count) for count in made.efficient_worker_counts]) or "no count"],
        ["fits", "yes" if made.cluster.fits else "no"],
    ]
    if forecast := made.forecast:
        rows.append(
            ["time", f"{_span(forecast.seconds, duration_in_words)} on the {forecast.hardware}, as an estimate"]
        )
        rows.append(["worker-hours", _span(forecast.worker_hours, _amount)])
        rows += [["cost", _span(forecast.cost, _amount)]] if forecast.cost else []
    print_rows(rows)
    _print_layouts(made)
    for phase in made.phases if len(made.phases) > 1 else ():
        lines = phase_lines(asdict(phase), estimated=any(source.estimated for source in made.sources))
        print(*map(one_line, lines), sep="\n")
    for assumption in made.assumptions:
        print(one_line(f"assumed: {assumption}"))
    for warning in made.warnings:
        print(one_line(f"warning: {warning}"))
