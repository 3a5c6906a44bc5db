"""The commands in one application, and the translation of errors into exit statuses."""

import io
import sys

import typer

from tiercel.spec.errors import InputError
from tiercel_service.cli import capacity, data, demo, doctor, jobs, metrics, serve, train
from tiercel_service.cli.common import BAD_INPUT, CommandFailed

app = typer.Typer(
    help="Pre-train Griffin language models. A job is a function of its spec.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for panel, commands in {
    "On this machine": (serve.serve, demo.demo, train.train, doctor.doctor),
    "Through a service": (
        jobs.submit,
        jobs.jobs,
        jobs.status,
        jobs.watch,
        jobs.logs,
        jobs.pause,
        jobs.resume,
        jobs.cancel,
    ),
    "On a job or a run folder": (metrics.metrics, capacity.capacity),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(data.app, name="data", rich_help_panel="On this machine")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may be more than the locale can write
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tiercel")
    except (InputError, CommandFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, CommandFailed) else BAD_INPUT)
