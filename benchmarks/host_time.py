"""The host's time for one micro-batch of the GPU examples: `python -m null_driver python -m benchmarks.host_time`.

Over the null driver a kernel takes no time, so a step's time is the host's. Each job runs as rank 0 of 8 under the real
driver, in a process of its own. A micro-batch's time is what each of them adds to a step.
"""

import argparse
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.machine import heading, in_fresh_process, row, spread
from benchmarks.releases import ROOT, code_of
from benchmarks.timed_job import write_text

_MOE = ("moe-fp8.yaml",)
JOBS = {
    "dense": ("griffin-1.3b.yaml", "model.vocab_size=49152"),
    "padded": (*_MOE, "precision=bf16-mixed"),
    "padded-fp8-torch": (*_MOE, "precision.fp8_backend=torch"),
    "padded-fp8-engine": (*_MOE, "precision.fp8_backend=transformer_engine"),
    "padded-no-graphs": (*_MOE, "precision=bf16-mixed", "train.cuda_graphs=false"),
    "dropless": (*_MOE, "precision=bf16-mixed", "moe.capacity_factor=null"),
}
WORKERS, FEW, MANY = 8, 1, 5  # and the micro-batches in a step of the first stage, and of the second
WARMUP_STEPS, TIMED_STEPS = 2, 5


def micro_batch_ms(file: str, *overrides: str) -> float:
    from null_driver.lone_rank import LoneRankLauncher
    from tiercel.driver.driver import train
    from tiercel.resolving.paths import read_document
    from tiercel.resolving.validation import validate_spec
    from tiercel.runs.folder import RunFolder

    with tempfile.TemporaryDirectory() as folder:
        document = read_document(ROOT / "examples" / file, overrides)
        batch, steps = document["batch"], WARMUP_STEPS + TIMED_STEPS
        few, many = (count * WORKERS * batch["micro_batch_size"] for count in (FEW, MANY))
        batch |= {"global_batch_size": many, "rampup_batch_size": [few, many - few, few * steps]}
        document["data"] = {"sources": [str(write_text(folder))]}
        document["train"] |= {"max_tokens": None, "max_steps": steps + TIMED_STEPS, "val_every": 0, "max_restarts": 0}
        document["optimizer"] = {"lr": 1e-4}
        # Drawing the weights and saving them would take minutes, and the null driver keeps none.
        with mock.patch("tiercel.training.job.Job._initialize"), mock.patch("tiercel.training.job.Job._save"):
            train(validate_spec(document), Path(folder, "run"), nullcontext(LoneRankLauncher()))
        seconds = defaultdict(list)
        for record in RunFolder(Path(folder, "run")).events.true_curve()[WARMUP_STEPS:]:
            size = record["global_batch_size"]
            seconds[size].append(size * batch["seq_length"] / record["tokens_per_second"])
    return 1e3 * (median(seconds[many]) - median(seconds[few])) / (MANY - FEW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--beside", metavar="COMMIT", help="also time that commit's code, in alternating rounds")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    heading("Job", "Milliseconds", *([options.beside, "Ratio"] if options.beside else []))
    for name in options.jobs or JOBS:
        ours, theirs = [], []
        for _ in range(options.rounds):
            ours.append(in_fresh_process(micro_batch_ms, *JOBS[name]))
            if options.beside and name != "padded-no-graphs":
                with code_of(options.beside):
                    theirs.append(in_fresh_process(micro_batch_ms, *JOBS[name]))
        ratios = [own / other for own, other in zip(ours, theirs, strict=False)]
        row(name, spread(ours, 1), *([spread(theirs, 1), spread(ratios, 2)] if theirs else []))


if __name__ == "__main__":
    main()
