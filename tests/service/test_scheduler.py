"""The scheduler under seeded random histories. Ray is played by a model of our own interface to it, `RayJobs` and
`ClusterState`; tests/deploy holds that interface to a real Ray."""

import random
from collections import Counter

import httpx
import pytest

from tests.service.helpers import as_user, submit
from tests.support import record
from tiercel.ray_cluster.capacity import REFUSED, Answer, Capacity
from tiercel.runs.drivers import DriverFiles, Verdict
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Manifest
from tiercel.spec.job import JobSpec
from tiercel_service.cluster.ray_jobs import Phase, Submission
from tiercel_service.cluster.state import ClusterState, ClusterUnusable
from tiercel_service.jobs import following, scheduler
from tiercel_service.jobs.backoff import Backoff
from tiercel_service.jobs.lifecycle import ON_CLUSTER

NODE, MOST_NODES = {"CPU": 2.0, "GPU": 0.0}, 4


class Driver:
    def __init__(self, name, folder):
        self.job, _, attempt = name.rpartition("-")
        self.folder, self.attempt, self.files = folder, int(attempt), DriverFiles(folder.place, int(attempt))
        self.submission, self.has_begun, self.must_stop = Submission(Phase.ALIVE), False, False

    def begin(self):
        spec = JobSpec.parse(self.files.read_order().spec)
        with self.folder.writing() as events:
            self.folder.write_manifest(Manifest(spec, {}, None), events, self.attempt)
            self.folder.mark()
            events.append(
                "start", attempt=self.attempt, step=0, workers=self.files.worker_limit() or spec.workers.fewest
            )
        self.has_begun = True

    def end(self, outcome, phase):
        record(self.folder.place, ("end", {"step": 0, "outcome": outcome, "reason": None}))
        self.files.write_verdict(Verdict(outcome))
        self.submission = Submission(phase)


class World:
    ends_with_service = False

    def __init__(self, chance, settings, has_autoscaler):
        self.jobs, self.chance, self.settings, self.has_autoscaler = self, chance, settings, has_autoscaler
        self.nodes, self.error_rate = 0, 0.15
        self.drivers, self.starts, self.finished = {}, Counter(), set()
        self.is_asked_for_more = False

    def _may_fail(self):
        if self.chance.random() < self.error_rate / 2:
            raise httpx.ReadTimeout("timed out")

    def living(self):
        return [driver for driver in self.drivers.values() if driver.submission.phase is Phase.ALIVE]

    def cluster_state(self, gangs):
        self._may_fail()
        if self.chance.random() < self.error_rate / 2:
            raise ClusterUnusable("its head is away")
        nodes = [NODE] * self.nodes
        if not self.has_autoscaler:
            return ClusterState(Capacity(nodes, nodes, "by_hand"), False)
        room = (MOST_NODES - len(self.living())) * NODE["CPU"] * (self.nodes < MOST_NODES)
        answers = {gang: Answer("coming", "on their way") if gang.workers <= room else REFUSED for gang in gangs}
        self.is_asked_for_more = any(answer is not REFUSED for answer in answers.values())
        return ClusterState(Capacity(nodes, nodes, "autoscaler"), False, answers)

    def submit(self, name, command, environment):
        self._may_fail()
        if name not in self.drivers:
            driver = Driver(name, RunFolder(self.settings.run_dir(name.rpartition("-")[0])))
            assert driver.job not in [other.job for other in self.living()], "a job has two drivers"
            self.drivers[name] = driver
        self._may_fail()  # only the reply is lost

    def status(self, name):
        self._may_fail()
        return self.drivers[name].submission if name in self.drivers else Submission(Phase.UNKNOWN)

    def stop(self, name):
        self._may_fail()
        self.drivers[name].must_stop = True
        self._may_fail()

    def advance(self, driver, may_finish):
        if driver.must_stop and not driver.has_begun:
            driver.submission = Submission(Phase.STOPPED)
        elif driver.must_stop:
            driver.end("stopped", Phase.STOPPED)
        elif not driver.has_begun:
            assert driver.job not in self.finished, "a job that had succeeded was started again"
            self.starts[driver.job, driver.attempt] += 1
            driver.begin()
        elif may_finish:
            driver.end("succeeded", Phase.SUCCEEDED)
            self.finished.add(driver.job)

    def mishap(self):
        living, kind = self.living(), self.chance.choice(["nodes", "nodes", "driver", "supervisor", "head"])
        if kind == "nodes":
            self.nodes = self.chance.randint(0, self.nodes if self.has_autoscaler else MOST_NODES)
        elif kind == "head":
            self.drivers.clear()
        elif living:
            ray_error = "JOB_SUPERVISOR_ACTOR_DIED: it died" if kind == "supervisor" else None
            self.chance.choice(living).submission = Submission(Phase.FAILED, ray_error=ray_error, exit_code=-9)


class History:
    def __init__(self, seed, api, service):
        self.chance, self.api, self.service = random.Random(seed), api, service
        self.world = World(self.chance, service.settings, has_autoscaler=seed % 2)
        self.wanted = {}  # the state in which each job should end
        self.users = {name: as_user(api, name, "user")[1] for name in "abc"}
        self.limits = {"a": 5, "b": 6} if seed % 4 < 2 else {}
        for user, most in self.limits.items():
            api.put(f"/limits/{user}", json={"max_workers": most})
        self.restart()

    def restart(self):
        self.scheduler = scheduler.Scheduler(self.service.settings, self.service.database, self.world)
        self.scheduler.background_tasks.start = lambda _, task: task()  # threads would not repeat a seed's history

    def jobs(self):
        return {job["id"]: job for job in self.api.get("/jobs", params={"limit": 200}).json()["jobs"]}

    def post(self):
        count, priority = self.chance.choice([1, 1, 2, 3, 5, [1, 4], [2, 9], 9]), self.chance.choice([0, 0, 0, 1, 2])
        keys = (f"workers.count={count}", f"priority={priority}", "train.max_restarts=100")
        job = submit(self.api, *keys, **self.users["c" if count == 9 else self.chance.choice("aabc")]).json()
        self.wanted[job["id"]] = "queued" if count == 9 else "succeeded"

    def request(self):
        job, verb = self.chance.choice(list(self.wanted)), self.chance.choice(["pause", "resume", "resume", "cancel"])
        if (reply := self.api.post(f"/jobs/{job}/{verb}")).is_success:
            resumed = "queued" if reply.json()["spec"]["workers"]["count"] == 9 else "succeeded"
            self.wanted[job] = {"pause": "paused", "cancel": "cancelled", "resume": resumed}[verb]

    def promised(self, job):
        count = job["spec"]["workers"]["count"]
        return count if isinstance(count, int) else self.scheduler._requests.workers[job["id"]]

    def tick(self):
        before = self.jobs()
        self.scheduler.tick(self.world)
        self.world.nodes += (
            self.world.is_asked_for_more and self.world.nodes < MOST_NODES and self.chance.random() < 0.5
        )
        on_cluster = {name: job for name, job in self.jobs().items() if job["state"] in ON_CLUSTER}
        assert {driver.job for driver in self.world.living()} <= on_cluster.keys(), "a driver runs unseen"
        return [job for name, job in on_cluster.items() if before[name]["state"] == "queued"], on_cluster

    def step(self, finish_rate):
        cpus = self.world.nodes * NODE["CPU"]
        started, on_cluster = self.tick()
        staying = [job for job in on_cluster.values() if job["state"] != "stopping"]
        leaving = {driver.job for driver in self.world.living()} - {job["id"] for job in staying}
        if started:  # an elastic job's limit may count on room that is being left: it takes only what is free
            assert sum(map(self.promised, staying)) <= cpus, "the cluster will be overfilled"
            assert sum(map(fewest, [*staying, *map(on_cluster.get, leaving)])) <= cpus, "the cluster is overfilled"
        for user, most in self.limits.items():
            assert sum(job["workers"] for job in on_cluster.values() if job["owner"] == user) <= most, "over a limit"
        for driver in self.world.living():
            if self.chance.random() < 0.7:
                self.world.advance(driver, self.chance.random() < finish_rate)


def fewest(job):
    count = job["spec"]["workers"]["count"]
    return count if isinstance(count, int) else count[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "seed"),
    [
        ("postgresql", 0),
        *(pytest.param("sqlite", seed, marks=[pytest.mark.thorough] * (seed > 2)) for seed in range(1, 40)),
    ],
    indirect=["service"],
)
def test_no_job_is_lost_or_started_twice_and_neither_the_cluster_nor_a_limit_is_overfilled(
    api, service, seed, monkeypatch
):
    monkeypatch.setattr(following, "RAY_BACKOFF", Backoff(0, 0))
    history = History(seed, api, service)
    world, moves = history.world, [history.post, history.request, history.world.mishap, history.restart, lambda: None]
    history.post()
    for move in history.chance.choices(moves, [5, 4, 4, 1, 6], k=100):
        move()
        history.step(finish_rate=0.15)

    world.error_rate, world.nodes = 0, world.nodes if world.has_autoscaler else MOST_NODES
    for _ in range(300):
        history.step(finish_rate=1)
        expected = history.wanted | dict.fromkeys(world.finished, "succeeded")  # a stop may come too late
        if (states := {name: job["state"] for name, job in history.jobs().items()}) == expected:
            break
    assert states == expected
    assert {name for name, state in states.items() if state == "succeeded"} == world.finished != set()
    assert set(world.starts.values()) == {1}
    assert not world.living()
