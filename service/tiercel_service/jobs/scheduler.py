"""The loop that brings Ray in line with the database. It keeps nothing that a restart could lose."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count

import httpx

from tiercel.runs.events import Outcome
from tiercel.runs.folder import RunFolder
from tiercel.spec.capacity import Gang
from tiercel.spec.errors import InputError
from tiercel_service.cluster.embedded import EmbeddedRay
from tiercel_service.cluster.external import ExternalRay, find_ray_token
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, Phase, RayJobs, Submission, describe_error
from tiercel_service.cluster.survey import STARTING, ClusterUnusable, Ray, Survey
from tiercel_service.jobs import attempts
from tiercel_service.jobs.ingest import ingest
from tiercel_service.jobs.lifecycle import ON_CLUSTER, State, Status, after_driver
from tiercel_service.jobs.queue import advance_queue, publish
from tiercel_service.jobs.records import set_status, status_of
from tiercel_service.settings import Settings
from tiercel_service.store.database import Database
from tiercel_service.store.queries import get_job, jobs_in_turn
from tiercel_service.store.tables import JobRow

log = logging.getLogger("tiercel")

_TICK_S = 0.05
_TICKS_PER_RAY_POLL = 10
_PAUSE_AFTER_ERROR_S = 2
FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 60.0  # after a failure of Ray's; the pause doubles with each


def _backoff_s(failures: int) -> float:
    return min(FIRST_RETRY_S * 2 ** min(failures, 10), _LONGEST_RETRY_S)


class Scheduler:
    """Of the replicas on one database, one acts, and the others stand by."""

    def __init__(self, settings: Settings, database: Database, ray: Ray | None = None) -> None:
        self._settings, self._database, self._ray = settings, database, ray
        if not ray and (url := settings.resolve_ray_url()):
            self._ray = ExternalRay(RayJobs(url, find_ray_token(), owner=str(settings.home)))
        self._leads: bool | None = None
        self._survey: Survey | str = STARTING  # or why there is none
        self._gangs: Mapping[Gang, int] = {}
        self._failed_starts = 0  # of an embedded Ray, in a row
        self._retry_at: dict[str, float] = {}  # by job
        self._news = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    @property
    def why_not_ready(self) -> str | None:
        """Only an embedded Ray counts: a replica must stay reachable to tell what is wrong with any other."""
        if self._leads is False or (self._ray is not None and self._ray.is_alive()):
            return None
        return self._survey if isinstance(self._survey, str) else STARTING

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
                    self.tick(self._running_ray(), ask_ray=ask_ray)
            except ClusterUnusable:
                self._closing.wait(_backoff_s(self._failed_starts))
                self._failed_starts += 1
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
        self._leads = self._database.leads()
        if not self._leads and isinstance(self._ray, EmbeddedRay):
            self._ray.stop()
            self._ray = None

    def _running_ray(self) -> Ray:
        if self._ray and self._ray.is_alive():
            return self._ray
        if isinstance(self._ray, EmbeddedRay):
            self._ray.stop()
            self._learn(self._ray.why_ended())
        elif not self._failed_starts:
            self._learn(STARTING)
            for job in self._jobs(*ON_CLUSTER):  # the last service was killed, and its Ray went with it
                with suppress(InputError, OSError):
                    ingest(self._database, job, self._folder(job.id))
                self._record_end(job, "stopped", None)
        try:
            self._ray = EmbeddedRay(self._settings.home / "ray.log")
        except (ClusterUnusable, OSError) as error:
            self._ray = None
            self._learn(str(error))
            raise ClusterUnusable from None
        self._failed_starts = 0
        return self._ray

    def tick(self, ray: Ray, *, ask_ray: bool = True) -> None:
        """One pass over the queue and the jobs. Steps are ingested even while Ray does not answer."""
        if ask_ray and not self._closing.is_set():
            ask_ray = self._place(ray)
        for job in self._jobs(*ON_CLUSTER):
            try:
                self._follow(ray, job, ask_ray=ask_ray)
            except httpx.HTTPError as error:
                self._tell(reason := describe_error(error))
                self._explain_delay(job, reason)

    def _place(self, ray: Ray) -> bool:
        """Gives whether Ray answers."""
        try:
            self._learn(ray.survey(self._gangs))
        except ClusterUnusable as error:
            self._learn(str(error))
        except httpx.HTTPError as error:
            self._learn(describe_error(error))
            return False
        return True

    def _learn(self, survey: Survey | str) -> None:
        self._survey = survey
        if isinstance(survey, str):
            self._tell(survey)
        else:
            cpus, gpus = (survey.capacity.total(name, at_most=False) for name in ("CPU", "GPU"))
            self._tell(f"Ray is ready, with {cpus:g} CPUs and {gpus:g} GPUs")
        publish(self._database, survey)
        self._gangs = advance_queue(self._database, survey, self._folder)

    def _tell(self, news: str) -> None:
        if news != self._news:
            log.info("%s", news)
        self._news = news

    def _drain(self, ray: Ray) -> None:
        deadline = time.monotonic() + SAVE_GRACE_S
        if ray.ends_with_service and (jobs := self._jobs(*ON_CLUSTER)):
            log.info("waiting for %s to save", ", ".join(job.id for job in jobs))
            while self._jobs(*ON_CLUSTER) and ray.is_alive() and time.monotonic() < deadline:
                self.tick(ray)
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
            if ray.jobs.status(name).phase is Phase.ALIVE:
                ray.jobs.stop(name)
            self._record_end(job, "failed", f"cannot use the run folder: {error}")

    def _reconcile(self, ray: Ray, job: JobRow, submission: Submission) -> None:
        should_stop = job.state == State.STOPPING or (self._closing.is_set() and ray.ends_with_service)
        if submission.phase is Phase.ALIVE:
            if should_stop:
                ray.jobs.stop(attempts.submission_name(job))
        elif submission.phase is not Phase.UNKNOWN or job.log_attempt >= job.submission:
            outcome, failure = attempts.ending(job, self._folder(job.id), submission)
            if outcome == "lost" and submission.ray_error and not should_stop and self._should_pause(job):
                self._explain_delay(job, f"{failure}; trying again")
            else:
                self._record_end(job, outcome, failure)
        elif should_stop:
            self._record_end(job, "stopped", None)
        else:
            has_gpus = None if isinstance(self._survey, str) else self._survey.capacity.has_gpus
            attempts.submit(ray, job, self._settings, has_gpus=has_gpus)

    def _should_pause(self, job: JobRow) -> bool:
        """Or a fault of a few seconds would use up all of a job's restarts."""
        if job.state != State.STARTING or job.failures >= job.spec["train"]["max_restarts"]:
            return False
        return time.monotonic() < self._retry_at.setdefault(job.id, time.monotonic() + _backoff_s(job.failures))

    def _explain_delay(self, job: JobRow, reason: str) -> None:
        if job.state == State.STARTING and job.reason != reason:
            with self._database.writing() as session:
                if (job := get_job(session, job.id)).state == State.STARTING:
                    set_status(session, job, Status(State.STARTING, reason))

    def _record_end(self, job: JobRow, outcome: Outcome, failure: str | None) -> None:
        self._retry_at.pop(job.id, None)
        with self._database.writing() as session:
            submission, job = job.submission, get_job(session, job.id)
            if job.submission != submission or job.state not in ON_CLUSTER:  # another replica has taken over
                return
            job.failures += outcome == "lost" and not job.outcome  # else the log has counted it
            may_restart = job.failures <= job.spec["train"]["max_restarts"]
            set_status(session, job, after_driver(status_of(job), outcome, failure, may_restart=may_restart))
        log.info("%s %s%s", job.id, job.state, f": {job.reason!a}" if job.reason else "")
