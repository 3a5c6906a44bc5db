"""A ladder's forecast against the run itself: `python -m benchmarks.forecast FOLDER TRAIN VALIDATION [PART...]`.

The forecast is written to the folder before the large run starts, and never again. It passes if that run has 30 times
the largest rung's compute or more, and ends within 2% of it, inside its interval, and nearer to it than to a line
through the last two rungs, on logarithmic axes. The parts read the text as bytes, and with a tokenizer of its own.
"""

import json

import numpy as np

from benchmarks.machine import heading, row
from benchmarks.novels import Bench, command_line, final
from benchmarks.recipe import small
from tiercel.resolving.validation import validate_spec
from tiercel.scaling.forecast import LossForecast, forecast_loss, read_run, standing
from tiercel.scaling.ladder import make_ladder

WIDTH, DEPTH, TOKENS, SHARE, VOCABULARY = 128, 6, 14e6, 0.066, 1024


def large_job(bench: Bench, part: str) -> dict:
    document = small(bench, "griffin-100m", WIDTH, DEPTH, TOKENS) | {"workers": {"accelerator": "cpu"}}
    document["data"]["tokenizer"] = bench.tokenizer(VOCABULARY) if part == "bpe" else None
    document["batch"]["micro_batch_size"] = 11  # of 55
    document["train"]["val_every"] = 200
    return document


def stored_forecast(bench: Bench, part: str) -> LossForecast:
    file = bench.folder / f"forecast-{part}.json"
    if not file.exists():
        spec = validate_spec(large_job(bench, part) | {"seed": 2})  # which is not the large run's
        rungs = enumerate(make_ladder(spec, SHARE), 1)
        runs = [read_run(bench.run(f"{part}-rung-{n}", rung.model_dump(mode="json")).place) for n, rung in rungs]
        file.write_text(json.dumps(forecast_loss(spec, runs), indent=2))
    return json.loads(file.read_text())


def compare(bench: Bench, part: str) -> None:
    forecast = stored_forecast(bench, part)
    heading(f"Rung, in {part}", "FLOPs", "Tokens", "Loss", "By the law")
    for number, rung in enumerate(forecast["rungs"], 1):
        row(number, f"{rung['flops']:.2e}", f"{rung['tokens']:,}", f"{rung['val_loss']:.4f}", f"{rung['fitted']:.4f}")
    x, y = np.log([(rung["flops"], rung["val_loss"]) for rung in forecast["rungs"][-2:]]).T
    line = np.exp(np.polyval(np.polyfit(x, y, 1), np.log(forecast["flops"])))
    reach = forecast["flops"] / forecast["rungs"][-1]["flops"]
    print(f"\nforecast {forecast['val_loss']:.4f}, {forecast['low']:.4f} to {forecast['high']:.4f}", flush=True)

    run = bench.run(f"{part}-job", large_job(bench, part))
    loss, validations = final(run), read_run(run.place).validations
    error, lines_error = forecast["val_loss"] / loss - 1, line / loss - 1
    passes = reach >= 30 and abs(error) < min(0.02, abs(lines_error)) and forecast["low"] <= loss <= forecast["high"]
    heading("Times the largest rung", "Loss", "The forecast's error", "The line's", "Passes")
    row(f"{reach:.0f}", f"{loss:.4f}", f"{error:+.1%}", f"{lines_error:+.1%}", "yes" if passes else "no")
    on_the_way = [standing(forecast, validations[: count + 1]) for count in range(len(validations))]
    print("\nat each validation:", ", ".join(each["status"] for each in on_the_way if each))


if __name__ == "__main__":
    bench, parts = command_line(__doc__, "bpe", "bytes")
    for part in parts:
        compare(bench, part)
