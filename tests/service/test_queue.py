from tests.service.helpers import submit
from tests.support import column, wait_for
from tiercel.runs.folder import RunFolder
from tiercel.spec.capacity import Capacity, Demand
from tiercel_service.cluster.external import Survey
from tiercel_service.jobs.lifecycle import State
from tiercel_service.jobs.placement import Claim, place
from tiercel_service.jobs.queue import advance_queue, publish
from tiercel_service.store.database import Database

NODE = {"CPU": 4.0}


def claim(job, count, priority=0, state=State.QUEUED, most=None, held=None, cpus=1.0, accelerator="auto"):
    held = 0 if state is State.QUEUED else held or count
    return Claim(job, priority, Demand(count, most or count, 1, cpus, accelerator), state, held)


def placed(*claims, nodes=(NODE,), at_most=None):
    return place(sorted(claims, key=lambda c: -c.priority), Capacity(list(nodes), list(at_most or nodes)))


def test_no_job_overtakes_one_that_waits_and_one_that_never_fits_blocks_nobody():
    running = claim("old", 1, state=State.RUNNING)
    decided = placed(running, claim("never", 5), claim("fits", 2), claim("waits", 2), claim("small", 1))
    assert (decided.start, decided.preempt) == (["fits"], {})
    assert decided.wait["never"].startswith("it needs 5 workers with 1 CPU each, and the cluster has only room for 4")
    assert decided.wait["waits"] == "waiting for room for 2 workers with 1 CPU each"
    assert decided.wait["small"].startswith("waiting behind")


def test_a_worker_must_fit_one_node_and_an_autoscalers_nodes_count():
    assert "only room for 0" in placed(claim("wide", 1, cpus=6), nodes=[NODE, NODE]).wait["wide"]
    gpus = [{"CPU": 64.0, "GPU": 8.0}] * 2
    decided = placed(claim("gpu", 16), claim("cpu", 4, accelerator="cpu"), claim("more", 1), at_most=[NODE, *gpus])
    assert (decided.start, list(decided.wait)) == (["gpu", "cpu"], ["more"])


def test_a_higher_priority_preempts_only_what_it_must():
    running = [claim("first", 2, state=State.RUNNING), claim("second", 2, state=State.RUNNING)]
    decided = placed(*running, claim("urgent", 2, priority=1))
    assert (decided.start, decided.preempt) == ([], {"second": "urgent"})
    assert not placed(*running, claim("equal", 2)).preempt
    assert not placed(*running, claim("too big", 5, priority=1)).preempt
    saving = placed(running[0], running[1]._replace(state=State.STOPPING), claim("urgent", 2, priority=1))
    assert (saving.start, saving.preempt) == ([], {})
    assert placed(running[0], claim("second", 2), claim("urgent", 2, priority=1)).start == ["urgent"]


def test_an_elastic_job_takes_what_is_left_and_gives_it_back():
    assert placed(claim("elastic", 1, most=9)).workers == {"elastic": 4}
    decided = placed(claim("elastic", 1, most=9, held=4, state=State.RUNNING), claim("new", 3))
    assert (decided.workers, decided.start, decided.preempt) == ({"elastic": 1, "new": 3}, [], {})


def test_decisions_reach_the_jobs_the_cluster_route_and_prometheus(api, service):
    capacity = Capacity([NODE], [NODE])

    def advance():
        publish(service.database, Survey(capacity, False), None)
        advance_queue(service.database, capacity, lambda job: RunFolder(service.settings.run_dir(job)))

    first, second = (submit(api, f"workers.count={count}").json()["id"] for count in ("[3, 8]", 2))
    advance()
    assert RunFolder(service.settings.run_dir(first)).worker_limit() == 4
    urgent = submit(api, "workers.count=2", "priority=1").json()["id"]
    advance()
    assert api.get(f"/jobs/{first}").json()["reason"] == f"preempted by {urgent}, which has a higher priority"
    assert api.delete(f"/jobs/{first}").status_code == 409
    cluster = api.get("/cluster").json()
    assert (column(cluster["queue"], "id"), cluster["resources"]["CPU"]) == (
        [urgent, second],
        {"total": 4, "at_most": 4, "used": 4},
    )
    exposed = api.get("/metrics").text
    assert 'tiercel_jobs{state="queued"} 2.0' in exposed
    assert f'tiercel_job_workers{{job_id="{first}",owner="admin"}} 4.0' in exposed


def test_one_replica_leads_until_it_is_gone(service):
    other = Database(service.settings.resolve_database_url())
    assert (service.database.leads(), other.leads()) == (True, not other.is_shared)
    service.database.close()
    wait_for(other.leads, "the other replica to lead", 10)
    other.close()
