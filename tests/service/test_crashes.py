"""A real service that is killed at random moments, among requests that take several steps. Its Ray is nowhere."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import pytest

from tests.service.running import RunningService
from tests.support import column, curve, document, run_job, wait_for
from tiercel.runs.folder import RunFolder

pytestmark = [pytest.mark.thorough, pytest.mark.ray]  # the second mark asks for the sealed network

ROUNDS, GRID = 12, {"optimizer.lr": [1e-3, 2e-3, 4e-3]}


class User:
    """Sends random requests about its own jobs, and remembers what was accepted."""

    def __init__(self, seed, parent, text):
        self._chance, self._parent, self._text = random.Random(seed), parent, text
        self._keys = (f"{seed}-{number}" for number in count())
        self.rates = {}  # by job, the rates that it may have: two while an amendment's reply is missing
        self.made, self.deleted, self.unanswered, self.accepted = set(), set(), None, []

    def _create(self, http, route, body, key):
        self.unanswered = route, body, key
        made = http.post(route, json=body, headers={"Idempotency-Key": key}).raise_for_status().json()
        self.unanswered = None
        assert route != "/sweeps" or len(made["jobs"]) == 3
        self.rates |= {job["id"]: {job["spec"]["optimizer"]["lr"]} for job in made.get("jobs", [made])}
        self.made |= self.rates.keys()

    def submit(self, http):
        self._create(http, "/jobs", document(self._text), next(self._keys))

    def branch(self, http):
        self._create(http, f"/jobs/{self._parent}/branch", {"overrides": {"optimizer.lr": 5e-4}}, next(self._keys))

    def sweep(self, http):
        self._create(http, "/sweeps", {"job": self._parent, "grid": GRID}, next(self._keys))

    def amend(self, http):
        job, rate = self._chance.choice(list(self.rates)), self._chance.uniform(1e-4, 1e-3)
        http.post(f"/jobs/{job}/pause")  # 409 where an earlier amendment was cut short
        self.rates[job].add(rate)
        http.post(f"/jobs/{job}/resume", json={"overrides": {"optimizer.lr": rate}}).raise_for_status()
        self.rates[job] = {rate}

    def delete(self, http):
        del self.rates[job := self._chance.choice(list(self.rates))]
        http.delete(f"/jobs/{job}").raise_for_status()
        self.deleted.add(job)

    def repeat_the_unanswered(self, http):
        if self.unanswered:
            self._create(http, *self.unanswered)

    def work_until_the_crash(self, http):
        with suppress(httpx.TransportError):
            self.repeat_the_unanswered(http)
            while True:
                changes = [self.amend, self.delete, self.delete] if self.rates else []
                (request := self._chance.choice([self.submit, self.branch, self.sweep, *changes]))(http)
                self.accepted.append(request.__name__)


def all_jobs(http):
    jobs, after = {}, {}
    while after is not None:
        page = http.get("/jobs", params=after).json()
        jobs |= {job["id"]: job for job in page["jobs"]}
        after = page["next"] and {"after": page["next"]}
    return jobs


@pytest.mark.parametrize("seed", range(2))
def test_every_accepted_change_stands_and_no_run_folder_is_without_a_job(tmp_path, text, seed):
    chance, runs = random.Random(seed), tmp_path / "runs"

    def start():
        return RunningService(tmp_path, text.parent, env={"TIERCEL_RAY_ADDRESS": "127.0.0.1:1"})

    with start() as service:
        parent = service.client.submit(document(text))["id"]
    run_job(runs / parent, text, stop_at=3)
    users, cut_short = [User(10 * seed + number, parent, text) for number in range(3)], 0
    for _ in range(ROUNDS):
        with start() as service, ThreadPoolExecutor(len(users)) as pool:
            (crash := threading.Timer(chance.uniform(0.5, 3), service.stop, [signal.SIGKILL])).start()
            list(pool.map(lambda user, http=service.http: user.work_until_the_crash(http), users))
            crash.join()
        cut_short += sum(bool(user.unanswered) for user in users)

    with start() as service:
        for user in users:
            user.repeat_the_unanswered(service.http)
        jobs = all_jobs(service.http)
        wait_for(lambda: {run.name for run in runs.iterdir()} <= jobs.keys(), "the leftovers to go", 30)
    # No job exists that nobody was told of, as a repeated request or a part of a sweep would leave.
    assert jobs.keys() <= {parent}.union(*(user.made for user in users))
    for user in users:
        assert not user.deleted & jobs.keys()
        assert all(jobs[job]["spec"]["optimizer"]["lr"] in rates for job, rates in user.rates.items())
    for job in (job for job in jobs.values() if job["parent"]):
        RunFolder(runs / job["id"]).checkpoint(3).verify()
        assert column(curve(runs / job["id"]), "step") == [1, 2, 3]
    assert {name for user in users for name in user.accepted} == {"submit", "branch", "sweep", "amend", "delete"}
    assert cut_short > ROUNDS / 2
