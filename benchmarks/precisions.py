"""One job in every precision: `python -m benchmarks.precisions SPEC [KEY=VALUE ...]`."""

import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.paths import read_document
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder

PRECISIONS = ["32", "bf16", "16", "{fp8: hybrid}", "{fp8: e4m3}", "{fp8: hybrid, fp8_recipe: tensorwise}"]


def main(spec_file: str, *overrides: str) -> None:
    print("| `precision` | Validation loss | Against fp32 | Skipped steps | Time per step |\n|---|---|---|---|---|")
    baseline = None
    for precision in PRECISIONS:
        spec = validate_spec(read_document(Path(spec_file), [*overrides, f"precision={precision}"]))
        with tempfile.TemporaryDirectory() as run_dir:
            train(spec, Path(run_dir), nullcontext(LocalLauncher(inline=True)))
            curve = RunFolder(Path(run_dir)).events.true_curve()
        loss, rate = curve[-1]["val_loss"], statistics.median(record["tokens_per_second"] for record in curve)
        baseline = baseline or (loss, rate)
        skipped = sum(record["skipped"] for record in curve)
        print(f"| `{precision}` | {loss:.4f} | {loss / baseline[0] - 1:+.2%} | {skipped} | {baseline[1] / rate:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
