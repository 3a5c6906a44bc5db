"""The loop that brings Ray in line with the database. It keeps nothing that a restart could lose."""

import logging
import threading
import time
from contextlib import suppress
from itertools import count

import httpx

from tiercel.runs.events import Outcome
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec
from tiercel_service.cluster.embedded import EmbeddedRay
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, Submission
from tiercel_service.jobs import attempts
from tiercel_service.jobs.ingest import ingest
from tiercel_service.jobs.lifecycle import ON_CLUSTER, State, after_driver
from tiercel_service.jobs.placement import place
from tiercel_service.jobs.records import set_status, status_of
from tiercel_service.settings import Settings
from tiercel_service.store.database import Database
from tiercel_service.store.queries import get_job, jobs_in_turn
from tiercel_service.store.tables import JobRow

log = logging.getLogger("tiercel")

_TICK_S = 0.1
_TICKS_PER_RAY_POLL = 5
_PAUSE_AFTER_ERROR_S = 2


def _spec(job: JobRow) -> JobSpec:
    return JobSpec.model_validate(job.spec)


class Scheduler:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        self._ray: EmbeddedRay | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def is_ready(self) -> bool:
        return self._ray is not None and self._ray.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Running jobs save and go back into the queue; then Ray stops."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        for job in self._jobs(*ON_CLUSTER):  # the last service was killed, and its Ray went with it
            with suppress(InputError, OSError):
                self._ingest(job)
            self._record_end(job, "stopped", None)
        for tick in count():
            try:
                self._tick(self._running_ray(), ask_ray=tick % _TICKS_PER_RAY_POLL == 0)
            except httpx.TransportError as error:
                log.warning("Ray does not answer (%s)", error)
                self._closing.wait(_PAUSE_AFTER_ERROR_S)
            except Exception:
                log.exception("the scheduler will try again")
                self._closing.wait(_PAUSE_AFTER_ERROR_S)
            if self._closing.wait(_TICK_S):
                break
        if self._ray:
            try:
                self._drain(self._ray)
            finally:
                self._ray.stop()

    def _tick(self, ray: EmbeddedRay, *, ask_ray: bool) -> None:
        if ask_ray and not self._closing.is_set():
            self._start_what_fits(ray)
        for job in self._jobs(*ON_CLUSTER):
            try:
                self._ingest(job)
                if ask_ray:
                    self._reconcile(ray, job)
            except (InputError, OSError) as error:  # one job's damaged folder must not hold up the others
                if ray.jobs.status(attempts.submission_name(job)) is Submission.ALIVE:
                    ray.jobs.stop(attempts.submission_name(job))
                self._record_end(job, "failed", f"cannot use the run folder: {error}")

    def _running_ray(self) -> EmbeddedRay:
        if self._ray is None or not self._ray.is_alive():
            if self._ray:
                self._ray.stop()
            self._ray = EmbeddedRay(self._settings.home / "ray.log")
            cpus, gpus = (self._ray.resources.get(name, 0) for name in ("CPU", "GPU"))
            log.info("Ray is ready, with %g CPUs and %g GPUs", cpus, gpus)
        return self._ray

    def _drain(self, ray: EmbeddedRay) -> None:
        deadline = time.monotonic() + SAVE_GRACE_S
        if jobs := self._jobs(*ON_CLUSTER):
            log.info("waiting for %s to save", ", ".join(job.id for job in jobs))
        while self._jobs(*ON_CLUSTER) and ray.is_alive() and time.monotonic() < deadline:
            self._tick(ray, ask_ray=True)
            time.sleep(_TICK_S * _TICKS_PER_RAY_POLL)

    def _jobs(self, *states: State) -> list[JobRow]:
        with self._database.reading() as session:
            return list(jobs_in_turn(session, states))

    def _folder(self, job: JobRow) -> RunFolder:
        return RunFolder(self._settings.run_dir(job.id))

    def _ingest(self, job: JobRow) -> None:
        ingest(self._database, job.id, self._folder(job))

    def _start_what_fits(self, ray: EmbeddedRay) -> None:
        if not self._jobs(State.QUEUED):
            return
        with self._database.writing() as session:
            queue, running = jobs_in_turn(session, [State.QUEUED]), jobs_in_turn(session, ON_CLUSTER)
            statuses = place(map(_spec, queue), map(_spec, running), ray.resources)
            for job, status in zip(queue, statuses, strict=True):
                set_status(session, job, status)

    def _reconcile(self, ray: EmbeddedRay, job: JobRow) -> None:
        name, folder = attempts.submission_name(job), self._folder(job)
        should_stop = job.state == State.STOPPING or self._closing.is_set()
        submission = ray.jobs.status(name)
        if submission is Submission.ALIVE:
            if should_stop:
                ray.jobs.stop(name)
        elif submission is Submission.UNKNOWN and job.log_attempt < job.submission and job.state != State.RUNNING:
            if should_stop:
                self._record_end(job, "stopped", None)
            else:
                attempts.submit(ray.jobs, job, folder, self._settings.home)
        else:
            self._ingest(job)  # the last state event comes after every step
            with self._database.reading() as session:
                job = get_job(session, job.id)
            self._record_end(job, *attempts.ending(job, folder, submission))

    def _record_end(self, job: JobRow, outcome: Outcome, failure: str | None) -> None:
        with self._database.writing() as session:
            job = get_job(session, job.id)
            job.failures += outcome == "lost" and not job.outcome  # else the log has counted it
            may_restart = job.failures <= _spec(job).train.max_restarts
            set_status(session, job, after_driver(status_of(job), outcome, failure, may_restart=may_restart))
        log.info("%s is %s%s", job.id, job.state, f": {job.reason}" if job.reason else "")
