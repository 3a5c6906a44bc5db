"""A job's goodput, from logs whose times are known."""

import pytest

from tests.service.helpers import catch_up, submit
from tests.support import document, record
from tiercel.checkpoints.format import commit
from tiercel.data.preparation import find_tokenizer, with_tokenizer
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Manifest
from tiercel.spec.job import JobSpec
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.lifecycle import State, Status
from tiercel_service.jobs.records import set_status

KEYS = ("batch={seq_length: 32, micro_batch_size: 2, global_batch_size: 4}",)
DAY = 20_000 * 86_400


def attempt(number, workers, joined_at, step_ends, ended_at, rewind=None):
    """List an attempt's events. `step_ends` is by step, and each step takes two seconds of its own."""
    first = min(step_ends) - 1
    counts = {"workers": workers, "global_batch_size": 4, "loss": 1.0, "tokens_per_second": 64.0}
    return [
        ("start", {"attempt": number, "step": first, "workers": workers}),
        ("joined", {"time": DAY + joined_at}),
        *([("rewind", {"step": first, "from_step": rewind, "reason": None})] if rewind else []),
        *(
            ("metrics", {"step": n, "time": DAY + at, "consumed_samples": 4 * n, **counts})
            for n, at in step_ends.items()
        ),
        ("end", {"step": first, "outcome": "lost", "reason": "worker 0 died", "time": DAY + ended_at}),
    ]


def place(service, name):
    with service.database.writing() as session:
        set_status(session, get_job(session, name), Status(State.STARTING))


def happen(api, service, name, happenings):
    record(service.settings.run_dir(name), *happenings)
    catch_up(service, name)
    return api.get(f"/jobs/{name}").json()


@pytest.fixture
def name(api, service, text):
    """A job that has been given its place, and has a run folder."""
    name = submit(api, *KEYS).json()["id"]
    folder = RunFolder(service.settings.run_dir(name))
    spec = JobSpec.parse(document(text, *KEYS))
    spec = with_tokenizer(spec, find_tokenizer(spec)).resolve(gpus_available=False)
    with folder.writing() as events:
        folder.write_manifest(Manifest(spec, {"sources": [], "validation": []}, None), events, 0)
    folder.mark()
    place(service, name)
    return name


FIRST = attempt(1, 2, 0, {1: 10, 2: 12, 3: 18, 4: 20}, 25)  # 8 s to start, 4 s to validate and 5 s to notice a death
SECOND = attempt(2, 1, 100, {3: 106, 4: 108, 5: 110}, 110, rewind=4)


@pytest.mark.parametrize("cut", [2, 3, 7])
def test_start_up_validation_and_rewound_steps_count_against_it(api, service, name, cut):
    assert api.get(f"/jobs/{name}").json()["goodput"] is None
    assert happen(api, service, name, FIRST)["goodput"] == pytest.approx(16 / 50)
    happen(api, service, name, SECOND[:cut])
    job = happen(api, service, name, SECOND[cut:])
    assert (job["goodput"], job["worker_hours"]) == pytest.approx(((8 + 6) / 60, 60 / 3600))
    assert api.get("/jobs").json()["jobs"][0]["goodput"] == job["goodput"]


def test_a_step_that_is_rewound_twice_is_taken_off_once(api, service, name):
    third = attempt(3, 1, 200, {3: 210}, 210, rewind=5)
    assert happen(api, service, name, [*FIRST, *SECOND, *third])["goodput"] == pytest.approx((8 + 2) / 70)


def test_a_branch_counts_only_its_own_steps_even_if_it_goes_back_before_them(api, service, name):
    happen(api, service, name, [*FIRST, *SECOND])
    commit(RunFolder(service.settings.run_dir(name)).checkpoint_folder(3), 2, [{"files": {}, "tensors": {}}])
    branch = api.post(f"/jobs/{name}/branch").raise_for_status().json()
    assert (branch["step"], branch["goodput"]) == (3, None)
    place(service, branch["id"])
    assert happen(api, service, branch["id"], attempt(3, 1, 300, {4: 308}, 310))["goodput"] == pytest.approx(2 / 10)
    from_nothing = attempt(4, 1, 400, {1: 404, 2: 406}, 410, rewind=4)
    assert happen(api, service, branch["id"], from_nothing)["goodput"] == pytest.approx(4 / 20)


def test_a_job_whose_first_steps_were_not_metered_has_none(api, service, name):
    with service.database.writing() as session:
        get_job(session, name).useful_hours = None
    assert happen(api, service, name, [*FIRST, *SECOND])["goodput"] is None
