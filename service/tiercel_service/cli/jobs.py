"""The commands that are clients of the API."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiercel_service.cli.common import BAD_INPUT, FAILED, AsJson, CommandFailed, JobId, Overrides, SpecFile, print_rows

if TYPE_CHECKING:
    from tiercel_service.client import Client

Job = dict[str, Any]


@contextmanager
def connected(url: str | None = None, token: str | None = None) -> Iterator["Client"]:
    from tiercel_service.client import Client

    try:
        with Client(url, token) as client:
            yield client
    except Client.Error as error:
        raise CommandFailed(str(error), BAD_INPUT if error.status and error.status < 500 else FAILED) from None


def follow(client: "Client", job: Job) -> Job:
    """Show the job's progress until it ends."""
    from tiercel_service.cli.progress import ProgressView

    with ProgressView(job["total_steps"]) as view:
        for event in client.events(job["id"]):
            view.show(event.kind, event.data)
    return client.job(job["id"])


def _exit_as(job: Job) -> None:
    if job["state"] != "succeeded":
        raise typer.Exit(FAILED)


def _time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else ""


def _print_job(job: Job, as_json: bool) -> None:
    if as_json:
        print(json.dumps(job))
        return
    fields = {
        **{key: job[key] for key in ("id", "name", "state", "reason", "attempt")},
        "step": f"{job['step']} of {job['total_steps']}",
        **{key: job[key] for key in ("consumed_samples", "global_batch_size")},
        **{key: _time(job[key]) for key in ("created_at", "started_at", "finished_at")},
    }
    print_rows([[key, value] for key, value in fields.items() if value not in (None, "")])


def submit(
    spec_file: SpecFile,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until the job ends.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Submit a job, and print its id."""
    from tiercel.spec.documents import read_document

    with connected() as client:
        job = client.submit(read_document(spec_file, overrides or ()))
        if not as_json:
            print(job["id"], flush=True)
        if watch:
            job = follow(client, job)
    if as_json:
        print(json.dumps(job))
    if watch:
        _exit_as(job)


def jobs(
    state: Annotated[str | None, typer.Option(help="Only jobs in this state.")] = None,
    name: Annotated[str | None, typer.Option(help="Only jobs with this name.")] = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with connected() as client:
        found = list(client.jobs(state=state, name=name))
    if as_json:
        print(json.dumps(found))
        return
    rows = [[j["id"], j["state"], f"{j['step']}/{j['total_steps']}", _time(j["created_at"]), j["name"]] for j in found]
    print_rows([["ID", "STATE", "STEP", "CREATED", "NAME"], *rows])


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show one job."""
    with connected() as client:
        _print_job(client.job(job_id), as_json)


def watch(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's progress until it ends. Ctrl-C leaves the job running."""
    with connected() as client:
        job = follow(client, client.job(job_id))
    _print_job(job, as_json)
    _exit_as(job)


def logs(job_id: JobId, as_json: AsJson = False) -> None:
    """Print what a job's driver and workers have printed."""
    with connected() as client:
        text = client.logs(job_id)
    print(json.dumps({"logs": text}) + "\n" if as_json else text, end="")


def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Have a job save at its next step and give up its workers."""
    with connected() as client:
        _print_job(client.pause(job_id), as_json)


def resume(job_id: JobId, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Queue a paused or failed job again. --set may change what leaves its result alone, such as workers."""
    with connected() as client:
        _print_job(client.resume(job_id, _anchored(overrides)), as_json)


def _anchored(overrides: list[str] | None) -> dict[str, Any]:
    """With no spec file to start from, relative paths start here."""
    from tiercel.spec.documents import anchor_paths, apply_override

    document: dict[str, Any] = {}
    for override in overrides or ():
        apply_override(document, override)
    anchor_paths(document, Path.cwd())
    return document


def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Cancel a job. A running one saves first."""
    with connected() as client:
        _print_job(client.cancel(job_id), as_json)
