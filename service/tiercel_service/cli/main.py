"""The commands in one application, and the translation of errors into exit statuses."""

import io
import sys

import typer

from tiercel.errors import InputError
from tiercel_service.cli import (
    cache,
    capacity,
    checkpoints,
    compare,
    data,
    demo,
    doctor,
    drain,
    drive,
    jobs,
    metrics,
    models,
    nemo,
    plan,
    serve,
    sweeps,
    tokens,
    tracking,
    train,
    users,
)
from tiercel_service.cli.common import BAD_INPUT, FAILED, CommandFailed, print_error

app = typer.Typer(
    help="Pre-train Griffin language models. A job is a function of its spec.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for panel, commands in {
    "On this machine": (
        serve.serve,
        demo.demo,
        plan.plan,
        train.train,
        doctor.doctor,
        drain.drain,
        tracking.track,
        cache.cache,
    ),
    "Through a service": (
        jobs.submit,
        jobs.jobs,
        jobs.status,
        jobs.watch,
        jobs.logs,
        jobs.pause,
        jobs.resume,
        jobs.branch,
        jobs.cancel,
        jobs.delete,
        sweeps.sweep,
        sweeps.sweeps,
        jobs.cluster,
        users.limits,
        users.usage,
    ),
    "With a model": (models.export, models.evaluate, models.generate, nemo.import_nemo),
    "On a job or a run folder": (
        metrics.metrics,
        compare.compare,
        capacity.capacity,
        checkpoints.checkpoints,
        checkpoints.pin,
        checkpoints.prune,
    ),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.command(hidden=True)(drive.drive)
app.add_typer(data.app, name="data", rich_help_panel="On this machine")
app.add_typer(tokens.app, name="token", rich_help_panel="Through a service")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may be more than the locale can write
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tiercel")
    except (InputError, CommandFailed) as error:
        print_error(error)
        sys.exit(error.status if isinstance(error, CommandFailed) else BAD_INPUT)
    except OSError as error:
        if not error.filename:
            raise
        print_error(f"cannot use {error.filename}: {error.strerror}")
        sys.exit(FAILED)
