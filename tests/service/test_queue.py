import time
from contextlib import suppress

import pytest
from sqlalchemy.exc import DBAPIError

from tests.postgres import FAR_ADDRESS, link_cut
from tests.service.helpers import submit
from tests.support import column, wait_for
from tiercel.ray_cluster.capacity import Capacity
from tiercel_service.cluster.state import ClusterState
from tiercel_service.db.database import Database
from tiercel_service.jobs.queue import advance_queue, publish, published

NODE = {"CPU": 4.0}


def test_decisions_reach_the_jobs_the_cluster_route_and_prometheus(api, service):
    cluster_state = ClusterState(Capacity([NODE], [NODE]), False)

    def advance():
        publish(service.database, cluster_state)
        return advance_queue(service.database, cluster_state)

    first, second = (submit(api, f"workers.count={count}").json()["id"] for count in ("[3, 8]", 2))
    assert advance().workers == {first: 4}
    urgent = submit(api, "workers.count=2", "priority=1").json()["id"]
    advance()
    assert api.get(f"/jobs/{first}").json()["reason"] == f"preempted by {urgent}, which has a higher priority"
    assert api.delete(f"/jobs/{first}").status_code == 409
    cluster = api.get("/cluster").json()
    assert (column(cluster["queue"], "id"), cluster["resources"]["CPU"]) == (
        [urgent, second],
        {"total": 4, "at_most": 4, "used": 4, "used_by_others": 0},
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


@pytest.mark.thorough
def test_a_replica_that_vanishes_while_it_writes_loses_the_lead_first_and_then_both_locks(postgres):
    url = postgres.new_database()
    far, near = Database(url.replace("127.0.0.1", FAR_ADDRESS)), Database(url)
    assert (far.leads(), near.leads()) == (True, False)
    with suppress(DBAPIError), far.writing() as session:
        session.connection()
        with link_cut():
            cut_at = time.monotonic()
            wait_for(lambda: not far.leads(), "it to step down", 60)
            assert not near.leads()
            publish(near, "written")
            wait_for(near.leads, "the takeover", 60)
            assert time.monotonic() - cut_at < 60
    with far.reading() as session:
        assert published(session) == (None, "written")
    assert not far.leads()
    far.close()
    near.close()
