"""The marks of restarts in a job's history."""

from tests.service.helpers import record_steps, submit
from tests.support import record
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.lifecycle import State, Status
from tiercel_service.jobs.records import set_status


def test_an_attempts_outcome_and_not_its_wording_tells_a_restart_from_a_new_phase(api, service):
    job = submit(api).json()["id"]
    with service.database.writing() as session:
        set_status(session, get_job(session, job), Status(State.STARTING))
    endings = [("next_phase", "on to the anneal"), ("lost", "phase two never begins"), ("resized", "a node has come")]
    for step, (outcome, reason) in enumerate(endings, 1):
        record_steps(service, job, {step: 1.0}, attempt=step)
        end = {"attempt": step, "step": step, "outcome": outcome, "reason": reason}
        record(service.settings.run_dir(job), ("end", end))
    record_steps(service, job, {4: 1.0}, attempt=4)
    marks = api.get(f"/jobs/{job}/history").json()["marks"]
    assert [(mark["step"], mark["reason"]) for mark in marks] == [(2, "phase two never begins"), (3, "a node has come")]
