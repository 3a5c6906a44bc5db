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
from tiercel_service.cluster.embedded import EmbeddedRay
from tiercel_service.cluster.external import ClusterUnusable, ExternalRay, Survey, find_ray_token
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, Submission, describe_error
from tiercel_service.jobs import attempts
from tiercel_service.jobs.ingest import ingest
from tiercel_service.jobs.lifecycle import ON_CLUSTER, State, after_driver
from tiercel_service.jobs.queue import advance_queue, publish
from tiercel_service.jobs.records import set_status, status_of
from tiercel_service.settings import Settings
from tiercel_service.store.database import Database
from tiercel_service.store.queries import get_job, jobs_in_turn
from tiercel_service.store.tables import JobRow

log = logging.getLogger("tiercel")

Ray = EmbeddedRay | ExternalRay

_TICK_S = 0.05
_TICKS_PER_RAY_POLL = 10
_PAUSE_AFTER_ERROR_S = 2


class Scheduler:
    """Of the replicas on one database, one acts, and the others stand by."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        url = settings.resolve_ray_url()
        self._ray: Ray | None = ExternalRay(url, find_ray_token()) if url else None
        self._leads: bool | None = None
        self._news = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def is_ready(self) -> bool:
        return self._leads is False or (self._ray is not None and self._ray.is_alive())

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Jobs on an embedded Ray save and go back into the queue. Those on any other run on."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        for tick in count():
            try:
                if (ask_ray := tick % _TICKS_PER_RAY_POLL == 0) or self._leads is None:
                    self._check_leadership()
                if self._leads:
                    self._tick(self._running_ray(), ask_ray=ask_ray)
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

    def _check_leadership(self) -> None:
        self._leads = None  # unknown, if the database does not answer
        self._leads = self._database.leads()
        if not self._leads and isinstance(self._ray, EmbeddedRay):
            self._ray.stop()
            self._ray = None

    def _running_ray(self) -> Ray:
        if self._ray and self._ray.is_alive():
            return self._ray
        if self._ray:
            self._ray.stop()
        else:
            for job in self._jobs(*ON_CLUSTER):  # the last service was killed, and its Ray went with it
                with suppress(InputError, OSError):
                    ingest(self._database, job, self._folder(job.id))
                self._record_end(job, "stopped", None)
        self._ray = EmbeddedRay(self._settings.home / "ray.log")
        return self._ray

    def _tick(self, ray: Ray, *, ask_ray: bool) -> None:
        """Steps are ingested even while Ray does not answer."""
        if ask_ray and not self._closing.is_set():
            ask_ray = self._place(ray)
        for job in self._jobs(*ON_CLUSTER):
            try:
                self._follow(ray, job, ask_ray=ask_ray)
            except httpx.HTTPError as error:
                self._tell(describe_error(error))

    def _place(self, ray: Ray) -> bool:
        """Gives whether Ray answers."""
        survey: Survey | None = None
        fault, answers = "Ray is starting", True
        try:
            survey = ray.survey()
        except ClusterUnusable as error:
            fault = str(error)
        except httpx.HTTPError as error:
            fault, answers = describe_error(error), False
        if survey:
            cpus, gpus = (survey.capacity.total(name, at_most=False) for name in ("CPU", "GPU"))
            self._tell(f"Ray is ready, with {cpus:g} CPUs and {gpus:g} GPUs")
        else:
            self._tell(fault)
        publish(self._database, survey, None if survey else fault)
        advance_queue(self._database, survey.capacity if survey else fault, self._folder)
        return answers

    def _tell(self, news: str) -> None:
        if news != self._news:
            log.info("%s", news)
        self._news = news

    def _drain(self, ray: Ray) -> None:
        deadline = time.monotonic() + SAVE_GRACE_S
        if ray.ends_with_service and (jobs := self._jobs(*ON_CLUSTER)):
            log.info("waiting for %s to save", ", ".join(job.id for job in jobs))
            while self._jobs(*ON_CLUSTER) and ray.is_alive() and time.monotonic() < deadline:
                self._tick(ray, ask_ray=True)
                time.sleep(_TICK_S * _TICKS_PER_RAY_POLL)

    def _jobs(self, *states: State) -> list[JobRow]:
        with self._database.reading() as session:
            return list(jobs_in_turn(session, states))

    def _folder(self, job_id: str) -> RunFolder:
        return RunFolder(self._settings.run_dir(job_id))

    def _fresh(self, job: JobRow) -> JobRow:
        with self._database.reading() as session:
            return get_job(session, job.id)

    def _follow(self, ray: Ray, job: JobRow, *, ask_ray: bool) -> None:
        name, folder = attempts.submission_name(job), self._folder(job.id)
        # Ray is asked first, so that the log is complete for a driver that has ended.
        submission = ray.jobs.status(name) if ask_ray else None
        try:
            ingest(self._database, job, folder)
            if submission:
                self._reconcile(ray, self._fresh(job), submission)
        except (InputError, OSError) as error:  # one job's damaged folder must not hold up the others
            if ray.jobs.status(name) is Submission.ALIVE:
                ray.jobs.stop(name)
            self._record_end(job, "failed", f"cannot use the run folder: {error}")

    def _reconcile(self, ray: Ray, job: JobRow, submission: Submission) -> None:
        should_stop = job.state == State.STOPPING or (self._closing.is_set() and ray.ends_with_service)
        if submission is Submission.ALIVE:
            if should_stop:
                ray.jobs.stop(attempts.submission_name(job))
        elif submission is not Submission.UNKNOWN or job.log_attempt >= job.submission:
            self._record_end(job, *attempts.ending(job, self._folder(job.id), submission))
        elif should_stop:
            self._record_end(job, "stopped", None)
        else:
            attempts.submit(ray, job, self._settings)

    def _record_end(self, job: JobRow, outcome: Outcome, failure: str | None) -> None:
        with self._database.writing() as session:
            submission, job = job.submission, get_job(session, job.id)
            if job.submission != submission or job.state not in ON_CLUSTER:  # another replica has taken over
                return
            job.failures += outcome == "lost" and not job.outcome  # else the log has counted it
            may_restart = job.failures <= job.spec["train"]["max_restarts"]
            set_status(session, job, after_driver(status_of(job), outcome, failure, may_restart=may_restart))
        log.info("%s %s%s", job.id, job.state, f": {job.reason!a}" if job.reason else "")
