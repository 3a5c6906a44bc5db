"""Limits, fairness, admins' pauses, the record of changes, and usage."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dashboard.scenes import move
from tests.service.helpers import as_user, catch_up, submit
from tests.support import column, document, run_job
from tiercel.ray_cluster.capacity import Answer, Capacity, Demand, Gang
from tiercel_service.cluster.state import ClusterState
from tiercel_service.db.database import Database
from tiercel_service.db.limits import Limit, Limits
from tiercel_service.jobs.fairness import MAX_OVERTAKINGS, Claim
from tiercel_service.jobs.lifecycle import ON_CLUSTER, State
from tiercel_service.jobs.placement import place
from tiercel_service.jobs.queue import advance_queue


def claim(job, count=1, most=None, held=0, priority=0, state=None, **more):
    """Its name's first letter is its owner."""
    state = state or (State.RUNNING if held else State.QUEUED)
    return Claim(job, priority, Demand(count, most or count, 1, 1.0, "cpu"), state, held, job[0], **more)


def placed(*claims, cpus=8, hours=(), growth="none", answers=(), **limits):
    nodes, given = [{"CPU": cpus}], Limits({user.replace("_", "*"): Limit(*own) for user, own in limits.items()})
    return place(
        sorted(claims, key=lambda c: -c.priority), Capacity(nodes, nodes, growth), dict(answers), given, dict(hours)
    )


def test_a_user_at_their_limit_holds_up_nobody_else_and_their_own_jobs_keep_their_order():
    decided = placed(claim("a1", 2, held=2), claim("a2", 2), claim("a3"), claim("b1", 3), claim("a4", 4), _=[3])
    assert decided.start == ["b1"]
    assert decided.wait["a2"] == decided.wait["a3"] == "waiting for room within a's limit of 3 workers"
    assert decided.wait["a4"].startswith("it needs 4 workers, over a's limit")


def test_whoever_uses_less_goes_first_once_any_limit_is_set():
    jobs = (claim("a1", held=1), claim("a2"), claim("a3"), claim("b1"), claim("b2"), claim("c1"))
    assert placed(*jobs, cpus=3).start == ["a2", "a3"]
    assert placed(*jobs, cpus=3, z=[1]).start == ["b1", "c1"]
    assert placed(*jobs, cpus=2, hours={"b": 5.0}, z=[1]).start == ["c1"]
    assert placed(*jobs, cpus=2, z=[1]).overtaken == ["a2"]
    assert placed(jobs[0], claim("a2", overtaken=MAX_OVERTAKINGS), *jobs[2:], cpus=2, z=[1]).start == ["a2"]


def test_a_lowered_limit_stops_the_youngest_jobs_and_caps_priorities():
    assert list(placed(claim("a1", 2, held=2), claim("a2", 2, held=2), a=[3]).preempt) == ["a2"]
    full = (claim("b1", 8, held=8), claim("a1", priority=5))
    assert (bool(placed(*full).preempt), bool(placed(*full, a=[None, 0]).preempt)) == (True, False)


def test_an_elastic_job_grows_only_into_what_its_owners_other_jobs_have_left():
    assert placed(claim("a1", most=8), a=[3]).workers == {"a1": 3}
    shrinking = placed(claim("a1", most=8, held=1, allowed=3), claim("a2"), claim("b1"), a=[3])
    assert (shrinking.workers["a1"], shrinking.start) == (2, ["b1"])
    leaving = claim("a2", 2, held=2, state=State.STOPPING)
    assert placed(claim("a1", most=8, held=1), leaving, a=[3]).workers == {"a1": 1}


def test_no_nodes_are_asked_for_beyond_a_limit():
    one, coming = Gang(1, 1.0, "cpu"), Answer("coming", "on their way")
    jobs = (claim("a1", most=50), *(claim(f"a{n}") for n in range(2, 9)))
    assert placed(*jobs, cpus=0, growth="autoscaler", answers={one: coming}, a=[3]).ask == {one: 3}


@pytest.mark.parametrize("seed", range(20))
def test_under_a_stream_of_small_jobs_nobody_exceeds_a_limit_and_nobody_starves(seed):
    chance, limits = random.Random(seed), {"a": [6], "_": [3]}
    jobs = [claim("a-for-ever", held=1), claim("a-wide", 5), *(claim(f"c{n}", chance.randint(1, 3)) for n in range(4))]
    waiting, hours = {job.job for job in jobs[1:]}, Counter(a=1000)
    for turn in range(400):
        jobs += [claim(f"{user}-{turn}") for user in "bd" if sum(job.owner == user for job in jobs) < 4]
        decided = placed(*jobs, cpus=6, hours=hours, **limits)
        jobs = [job._replace(overtaken=job.overtaken + decided.overtaken.count(job.job)) for job in jobs]
        jobs = [j._replace(state=State.RUNNING, held=j.demand.fewest) if j.job in decided.start else j for j in jobs]
        held = Counter(job.owner for job in jobs for _ in range(job.held))
        assert held.total() <= 6
        assert all(count <= 3 for user, count in held.items() if user != "a")
        hours, waiting = hours + held, waiting - set(decided.start)
        jobs = [job for job in jobs if not job.held or job.job == "a-for-ever" or chance.random() < 0.6]
    assert not waiting


def test_only_admins_change_limits_and_everyone_reads_them(api):
    (_, user), (_, viewer) = as_user(api, "one", "user"), as_user(api, "v", "viewer")
    body = {"max_workers": 2, "max_priority": 1}
    assert api.get("/me", **user).json() == {"user": "one", "role": "user", "limits": dict.fromkeys(body)}
    for method in ("PUT", "DELETE"):
        assert {api.request(method, "/limits/*", json=body, **who).status_code for who in (user, viewer)} == {403}
    assert api.put("/limits/*", json=body).json() == {"user": "*", **body}
    assert api.get("/me", **user).json()["limits"] == body
    api.put("/limits/one", json={"max_workers": 5})
    assert api.get("/limits/one", **viewer).json() == {"user": "one", "max_workers": 5, "max_priority": None}
    assert column(api.get("/limits", **viewer).json()["limits"], "user") == ["*", "one"]
    assert (api.delete("/limits/one").json()["max_workers"], api.delete("/limits/one").status_code) == (2, 404)
    assert api.put("/limits/one", json={"max_worker": 1}).status_code == 422
    for route in ("/me", "/limits", "/limits/one", "/usage", "/sweeps"):
        assert [api.get(route, **who).status_code for who in (viewer, {"headers": {"Authorization": ""}})] == [200, 401]


def test_limits_hold_at_submission_on_a_resume_and_in_a_sweep(api):
    _, user = as_user(api, "one", "user")
    api.put("/limits/one", json={"max_workers": 2, "max_priority": 1})
    assert submit(api, "workers.count=3", **user).json()["detail"].startswith("workers.count: 3 is over one's")
    job = submit(api, "workers.count=[1, 8]", **user).json()["id"]
    api.post(f"/jobs/{job}/pause", **user)
    for who in (user, {}):
        assert api.post(f"/jobs/{job}/resume", json={"overrides": {"priority": 2}}, **who).status_code == 403
    assert api.post("/sweeps", json={"spec": document("text"), "grid": {"priority": [1, 2]}}, **user).status_code == 403
    assert (len(api.get("/jobs").json()["jobs"]), api.get("/sweeps").json()["sweeps"]) == (1, [])


def test_replicas_that_both_schedule_stay_within_a_limit(api, service):
    api.put("/limits/*", json={"max_workers": 2})
    for _ in range(8):
        submit(api)
    databases = [Database(service.settings.resolve_database_url()) for _ in range(4)]
    cluster_states = [ClusterState(Capacity([{"CPU": cpus}], [{"CPU": cpus}]), False) for cpus in (1, 8, 2, 8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(advance_queue, databases * 3, cluster_states * 3))
    assert sum(job["state"] in ON_CLUSTER for job in api.get("/jobs").json()["jobs"]) == 2
    for database in databases:
        database.close()


def test_an_admins_pause_holds_and_every_change_has_its_author(api):
    _, user = as_user(api, "one", "user")
    path = f"/jobs/{submit(api, **user).json()['id']}"
    api.post(f"{path}/pause", **user)
    assert api.post(f"{path}/pause").json()["held_by"] == "admin"
    assert "ask an admin to resume it" in api.post(f"{path}/resume", **user).json()["detail"]
    assert api.post(f"{path}/resume", json={"overrides": {"priority": 1}}).json()["held_by"] is None
    api.post(f"{path}/cancel", **user)
    api.delete(path)
    changes = api.get(f"{path}/changes", **user).json()["changes"]
    told = " ".join(f"{change['user']}:{change['action']}" for change in changes)
    assert told == "one:submit one:pause admin:pause admin:resume one:cancel admin:delete"
    assert changes[3]["detail"] == {"overrides": {"priority": 1}}
    assert api.get("/jobs/job-none/changes").status_code == 404


def test_a_revocation_shows_the_users_live_jobs_and_can_stop_them(api):
    token, user = as_user(api, "one", "user")
    live, ended, _ = (submit(api, **who).json()["id"] for who in (user, user, {}))
    api.post(f"/jobs/{ended}/cancel")
    for query, state in (("", "queued"), ("?jobs=pause", "paused"), ("?jobs=cancel", "cancelled")):
        jobs = api.delete(f"/tokens/{token['id']}{query}").json()["jobs"]
        assert [(job["id"], job["state"]) for job in jobs] == [(live, state)]


@pytest.mark.slow
def test_usage_counts_what_was_trained_and_outlives_the_job(api, service, text):
    _, user = as_user(api, "one", "user")
    parent = submit(api).json()["id"]
    records = run_job(service.settings.run_dir(parent), text, "train.checkpoint_every=8", "train.keep_checkpoints=9")
    catch_up(service, parent)
    branch = api.post(f"/jobs/{parent}/branch", json={"step": 8}, **user).json()["id"]
    assert column(api.get("/usage").json()["usage"], "tokens") == [88 * 32, 0]
    move(service, branch, "starting")
    run_job(service.settings.run_dir(branch), text)
    catch_up(service, branch)
    job = api.delete(f"/jobs/{parent}").json()
    admin, one = api.get("/usage", params={"days": 2}).json()["usage"]
    assert (admin["tokens"], one["tokens"], job["val_loss"]) == (88 * 32, 32 * 32, records[-1]["val_loss"])
    assert admin["worker_hours"] == pytest.approx(job["worker_hours"])
    assert 0 < records[-1]["time"] - records[0]["time"] < 3600 * admin["worker_hours"] < 120
