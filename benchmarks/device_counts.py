"""What one GPU is asked to do in a step: launches, bytes, collectives and waits. It needs no GPU, and gives no times.

Run it over the null driver. With no spec it compares the real models. With one it lists that job's operators.
"""

import argparse
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.step_counts.job import EXAMPLES, count_steps, job_spec
from benchmarks.step_counts.ledger import PARTS, REST, Entry
from tiercel.errors import SpecError
from tiercel.training.fast_paths import compile_layers

_EXPERTS = EXAMPLES / "moe-fp8.yaml"
JOBS = {
    "griffin-1.3b": (EXAMPLES / "griffin-1.3b.yaml", ["model.vocab_size=49152"]),  # its tokenizer's
    "MoE, FP8": (_EXPERTS, ["precision.fp8_backend=torch"]),
    "MoE, bf16": (_EXPERTS, ["precision=bf16-mixed"]),
    "MoE, bf16, dropless": (_EXPERTS, ["precision=bf16-mixed", "moe.capacity_factor=null"]),
}
_LAUNCHES = {
    "matmul": "Matmuls",
    "triton": "Tiercel's Triton kernels",
    "compiled": "Inductor's kernels",
    "other": "Other operators",
}
_HEAVIEST = 25


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    first, *others = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _cell(entries: list[Entry]) -> str:
    if not entries or entries[0].kind == "sync":
        return f"{len(entries):,}" if entries else ""
    return f"{len(entries):,} / {sum(entry.bytes for entry in entries) / 1e9:,.1f}"


def comparison(steps: dict[str, list[Entry]]) -> str:
    """A column for each step."""

    def rows(label: Callable[[Entry], str | None], order: Iterable[str] = ()) -> list[list[str]]:
        found = {label(entry) for entries in steps.values() for entry in entries} - {None}
        return [
            [name, *(_cell([entry for entry in entries if label(entry) == name]) for entries in steps.values())]
            for name in dict.fromkeys(order or sorted(found))
            if name in found
        ]

    launches = [
        *rows(lambda entry: "**All**" if entry.kind in _LAUNCHES else None),
        *rows(lambda entry: _LAUNCHES.get(entry.kind), _LAUNCHES.values()),
    ]
    tables = {
        "Launches / GB": launches,
        "The same, by part": rows(lambda e: e.part if e.kind in _LAUNCHES else None, [*PARTS.values(), REST]),
        "Collectives / GB": rows(lambda entry: f"`{entry.name}`" if entry.kind == "collective" else None),
        "Host-device syncs": rows(lambda entry: f"`{entry.name}`" if entry.kind == "sync" else None),
    }
    return "\n\n".join(_table([title, *steps], body) for title, body in tables.items())


def heaviest_operators(step: list[Entry]) -> str:
    launches, traffic = Counter(), Counter()
    for entry in step:
        if entry.kind in _LAUNCHES:
            launches[entry.part, entry.name] += 1
            traffic[entry.part, entry.name] += entry.bytes
    rows = (
        (part, f"`{name}`", f"{launches[part, name]:,}", f"{size / 1e9:,.1f}")
        for (part, name), size in traffic.most_common(_HEAVIEST)
    )
    return _table(["Part", "Operator", "Launches", "GB"], rows)


def real_models() -> str:
    return comparison({name: count_steps(job_spec(*job), prepare=compile_layers).step for name, job in JOBS.items()})


def main() -> None:
    parser = argparse.ArgumentParser("python -m null_driver python -m benchmarks.device_counts", description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, help="a job's file; its data need not exist")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rank", type=int, default=0, help="among the spec's fewest workers")
    parser.add_argument("--micro-batches", type=int, default=1, help="in this rank's step")
    options = parser.parse_intermixed_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if not options.spec:
        if (options.rank, options.micro_batches) != (0, 1):
            parser.error("--rank and --micro-batches need a spec")
        print(real_models())
        return
    try:
        spec = job_spec(options.spec, options.overrides)
        if options.rank not in range(spec.workers.fewest) or options.micro_batches < 1:
            parser.error(f"--rank must be from 0 to {spec.workers.fewest - 1}, and --micro-batches at least 1")
        if not spec.model.vocab_size:
            parser.error("set model.vocab_size; no tokenizer is read here")
        prepare = compile_layers if spec.train.compile else lambda _: None
        run = count_steps(spec, rank=options.rank, micro_batches=options.micro_batches, prepare=prepare)
    except SpecError as error:
        parser.error(str(error))
    print(comparison({"A step": run.step, "Validating a micro-batch": run.validation}))
    print(f"\n{heaviest_operators(run.step)}")


if __name__ == "__main__":
    main()
