"""`tiercel compare`."""

import html
import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from tiercel.spec.errors import InputError
from tiercel_service.cli.common import AsJson, connected, is_run_folder, is_sweep, one_line, print_rows

if TYPE_CHECKING:
    from tiercel.runs.trends import Trend
    from tiercel.spec.job import JobSpec

_POINTS, _ROWS = 2000, 4
_LOSSES = ("loss", "val_loss")

Curve = list[tuple[float, float | None]]  # by tokens; None is not finite


class _Run(NamedTuple):
    name: str
    spec: "JobSpec"
    trends: list["Trend"]

    def curve(self, key: str) -> Curve:
        course, points = self.spec.course, Curve()
        for trend in self.trends:
            if key == "loss" and "not_finite" in trend.metrics and key not in trend.metrics:
                points.append((course.after(trend.to_step).tokens, None))
            elif key in trend.metrics:
                _, middle, mean, *_ = trend.metrics[key]
                points.append((course.after(round(middle)).tokens, mean))
        return points


def _read(names: list[str]) -> Iterator[_Run]:
    from tiercel.runs.folder import RunFolder
    from tiercel.runs.trends import Trend, widened, width_for
    from tiercel.spec.job import JobSpec

    for name in names:
        if is_run_folder(name) and not is_sweep(name):
            spec, events = (folder := RunFolder(name)).read_manifest().spec, folder.events
            steps = map(Trend.of_step, events.standing("metrics"))
            yield _Run(name, spec, list(widened(steps, width_for(events.summary().reached, _POINTS))))
            continue
        with connected() as client:
            for job in client.sweep(name)["jobs"] if is_sweep(name) else [client.job(name)]:
                trends = [Trend(*each) for each in client.trends(job["id"], points=_POINTS)["stretches"]]
                yield _Run(job["id"], JobSpec.restore(job["spec"]), trends)


def _at(curve: Curve, tokens: float) -> float | None:
    """On the line between its neighbours."""
    place = bisect_left(curve, tokens, key=lambda point: point[0])
    if place == len(curve) or (place == 0 and curve[0][0] != tokens):
        return None
    (before, low), (after, high) = curve[max(0, place - 1)], curve[place]
    if after == tokens or low is None or high is None:
        return high if after == tokens else None
    return low + (high - low) * (tokens - before) / (after - before)


def _at_equal_tokens(curves: Sequence[Curve]) -> list[tuple[int, list[float | None]]]:
    """At a few points of the sparsest curve, the last of them as far as all have got."""
    if not (begun := [curve for curve in curves if curve]):
        return []
    end = min(curve[-1][0] for curve in begun)
    shared = [*min(([tokens for tokens, _ in curve if tokens < end] for curve in begun), key=len), end]
    chosen = sorted({shared[-(-len(shared) * row // _ROWS) - 1] for row in range(1, _ROWS + 1)})
    return [(int(tokens), [_at(curve, tokens) for curve in curves]) for tokens in chosen]


def _differences(runs: Sequence[_Run]) -> dict[str, list[str]]:
    from tiercel.tracking.tracker import flattened

    specs = [dict(flattened(run.spec.model_dump(mode="json", exclude={"name"}))) for run in runs]
    by_key = {key: [spec.get(key, "null") for spec in specs] for spec in specs for key in spec}
    return {key: values for key, values in by_key.items() if len(set(values)) > 1}


def _plot(runs: Sequence[_Run], keys: dict[str, list[str]], file: Path) -> None:
    from plotly.colors import qualitative
    from plotly.subplots import make_subplots

    figure = make_subplots(rows=2, shared_xaxes=True, subplot_titles=("Loss", "Validation loss"), x_title="Tokens")
    for place, run in enumerate(runs):
        told = " ".join(f"{key}={values[place][:24]}" for key, values in list(keys.items())[:3])
        style = {"name": html.escape(f"{run.name} {told}", quote=False), "legendgroup": str(place)}
        for row, curve in enumerate(map(run.curve, _LOSSES), 1):
            x, y, colour = [x for x, _ in curve], [y for _, y in curve], qualitative.Dark24[place % 24]
            figure.add_scatter(x=x, y=y, row=row, col=1, line={"color": colour}, showlegend=row == 1, **style)
    figure.update_layout(template="plotly_white").write_html(file)


def compare(
    names: Annotated[list[str], typer.Argument(metavar="JOB...", help="Ids of jobs or sweeps, or run folders.")],
    plot: Annotated[Path, typer.Option(metavar="FILE.html", help="A page that needs no network.")] = Path(
        "compare.html"
    ),
    as_json: AsJson = False,
) -> None:
    """Show the keys in which jobs differ and their losses at equal tokens, and write a plot."""
    if plot.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--plot {plot}: the plot is a web page; name a file that ends in .html")
    runs = list(_read(list(dict.fromkeys(names))))
    keys, losses = _differences(runs), {key: _at_equal_tokens([run.curve(key) for run in runs]) for key in _LOSSES}
    _plot(runs, keys, plot)
    if as_json:
        rows: dict[str, Any] = {key: [{"tokens": n, "values": own} for n, own in losses[key]] for key in losses}
        print(json.dumps({"jobs": [run.name for run in runs], "keys": keys, **rows, "plot": str(plot)}))
        return
    table = [["", *(run.name for run in runs)], *([key, *(v[:40] for v in values)] for key, values in keys.items())]
    for key, found in losses.items():
        table += [[f"{key} at {n:,} tokens", *("-" if v is None else f"{v:.4f}" for v in own)] for n, own in found]
    print_rows(table)
    print(one_line(f"the plot is {plot}"))
