"""The routes and the store, on a real database. No scheduler runs, so jobs stay queued."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.service.helpers import record_steps, submit
from tests.support import column, document, record, run_job, tiercel
from tiercel.errors import InputError
from tiercel_service.db.database import Database
from tiercel_service.db.tables import Base


def test_three_mistakes_come_back_in_one_422_and_nothing_starts(api, service):
    response = api.post(
        "/jobs", json=document("absent.txt", "optimizer.warmup_step=3", "batch.rampup_batch_size=[4, 8, 48]")
    )
    assert response.status_code == 422
    assert {tuple(line["loc"]): line["type"] for line in response.json()["detail"]} == {
        ("body", "optimizer", "warmup_step"): "extra_forbidden",
        ("body", "batch", "rampup_batch_size"): "value_error",
        ("body", "data", "sources", 0): "source",
    }
    assert api.get("/jobs").json() == {"jobs": [], "next": None}
    assert not (service.settings.home / "runs").exists()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 422),
        (b"[1]", 422),
        (b"a: [", 422),
        (b"\xff\xfd", 422),
        (b"1: 2", 422),
        (b'{"\\ud800": 1}', 422),
        (b" " * 1_000_001, 413),
    ],
    ids=range(7),
)
def test_bodies_that_are_no_spec(api, body, status):
    assert api.post("/jobs", content=body).status_code == status


def test_yaml_is_accepted_and_relative_paths_start_at_the_first_data_root(api, text):
    response = api.post("/jobs", content=yaml.safe_dump(document("text", "name=<b>'; --")))
    job = api.get(response.headers["Location"]).json()
    assert (job["state"], job["name"], job["owner"], job["total_steps"]) == ("queued", "<b>'; --", "admin", 10)
    assert [(source["path"], source["weight"]) for source in job["spec"]["data"]["sources"]] == [(str(text), None)]
    assert "outside the data roots" in api.post("/jobs", json=document(__file__)).text


def test_only_the_probes_and_the_description_need_no_token(api, service):
    description = api.get("/openapi.json").json()
    assert "seq_length" in description["components"]["schemas"]["BatchSpec"]["properties"]
    statuses = {
        (method, path): {
            api.request(method, path, headers={"Authorization": value}).status_code for value in ("", "Bearer no")
        }
        for path, methods in description["paths"].items()
        for method in methods
    }
    assert (statuses.pop(("get", "/healthz")), statuses.pop(("get", "/readyz"))) == ({200}, {503})
    assert len(statuses) >= 7
    assert all(found == {401} for found in statuses.values())
    assert service.settings.token_file.stat().st_mode & 0o777 == 0o600
    assert service.settings.find_or_create_token() == service.token


def test_listing_pages_and_filters(api):
    ids = [submit(api, f"name=n{n % 2}").json()["id"] for n in range(5)][::-1]
    assert api.post(f"/jobs/{ids[1]}/cancel").json()["state"] == "cancelled"

    def listed(**query):
        page = api.get("/jobs", params=query).json()
        return column(page["jobs"], "id"), page["next"]

    first, cursor = listed(limit=3)
    assert (first, listed(limit=2, after=cursor)) == (ids[:3], (ids[3:], None))
    assert (listed(state="cancelled")[0], listed(name="n0")[0]) == ([ids[1]], ids[::2])
    assert api.get("/jobs").json()["jobs"] == [api.get(f"/jobs/{job}").json() for job in ids]
    assert api.get("/jobs", params={"stat": "queued"}).status_code == 422


@pytest.mark.parametrize("route", ["", "/metrics", "/events", "/logs"])
def test_an_unknown_job_is_a_404(api, route):
    assert api.get(f"/jobs/job-0{route}").status_code == 404


def test_an_idempotency_key_makes_one_job(api):
    headers = {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(50) as pool:
        ids = set(pool.map(lambda _: submit(api, headers=headers).json()["id"], range(50)))
    assert len(ids) == len(api.get("/jobs").json()["jobs"]) == 1
    assert submit(api, "seed=1", headers=headers).status_code == 409


def test_ingest_gives_the_true_curve_and_keeps_abandoned_steps(api, service):
    job_id = submit(api).json()["id"]

    def log(attempt, steps):
        record_steps(service, job_id, dict.fromkeys(steps, 1.0), attempt)

    def read(**query):
        page = api.get(f"/jobs/{job_id}/metrics", params=query).json()
        return [(each["attempt"], each["step"]) for each in page["metrics"]], page["next"]

    log(1, [1, 2, 3, 4])
    record(service.settings.run_dir(job_id), ("rewind", {"attempt": 2, "step": 2, "from_step": 4}))
    log(2, [])
    assert [api.get(f"/jobs/{job_id}").json()[key] for key in ("step", "consumed_samples")] == [2, 8]
    log(2, [3])
    assert read() == ([(1, 1), (1, 2), (2, 3)], None)
    assert (read(limit=2)[1], read(after=2)[0]) == ("2", [(2, 3)])
    assert read(attempt=1)[0] == [(1, step) for step in (1, 2, 3, 4)]

    api.post(f"/jobs/{job_id}/cancel")
    stream = api.get(f"/jobs/{job_id}/events").text.splitlines()
    kinds = [line.removeprefix("event: ") for line in stream if line.startswith("event: ")]
    assert kinds == ["state", *["metrics"] * 4, "rewind", "metrics", "state"]
    assert json.loads(stream[-3].removeprefix("data: "))["state"] == "cancelled"


def test_the_migrations_build_the_tables(service):
    with service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_database_from_a_newer_release_is_refused(service):
    with service.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer release"):
        Database(service.settings.resolve_database_url())


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "TIERCEL_RAY_ADDRESS=ray://localhost:1",
        "TIERCEL_DATABASE_URL=postgresql://u:secret@127.0.0.1:1/x",
        "TIERCEL_DATA_ROOTS=/absent",
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(setting):
    name, value = setting.split("=")
    run = tiercel("serve", "--port", 0, env={name: value}, timeout=60)
    assert (run.returncode, run.stderr.startswith(f"error: {name}")) == (2, True)
    assert "secret" not in run.stderr


def test_a_client_without_a_service_says_what_to_do():
    run = tiercel("jobs", env={"TIERCEL_URL": "http://127.0.0.1:1"})
    assert (run.returncode, "start `tiercel serve`" in run.stderr) == (1, True)


@pytest.mark.slow
def test_capacity_advice_needs_steps_of_a_model_with_experts(api, service, text):
    keys = ("moe={num_experts: 4, capacity_factor: 1}", "train.max_steps=2")
    job, dense = submit(api, *keys).json(), submit(api).json()
    assert api.get(f"/jobs/{job['id']}/capacity").status_code == 409
    last = run_job(service.settings.run_dir(job["id"]), text, *keys)[-1]
    advice = api.get(f"/jobs/{job['id']}/capacity", params={"from_step": 2}).json()
    assert next(entry for entry in advice["factors"] if entry["factor"] == 1)["drop_rate"] == last["moe_drop_rate"]
    run_job(service.settings.run_dir(dense["id"]), text, stop_at=1)
    assert "dense" in api.get(f"/jobs/{dense['id']}/capacity").json()["detail"]


@pytest.mark.slow
def test_the_samples_of_any_step(api, service, text):
    job = submit(api).json()
    assert api.get(f"/jobs/{job['id']}/steps/1/samples").status_code == 409
    (step,) = run_job(service.settings.run_dir(job["id"]), text, stop_at=1)
    first, last, beyond = (api.get(f"/jobs/{job['id']}/steps/{step}/samples") for step in (1, 10, 11))
    assert first.json()["data_hash"] == step["data_hash"]
    assert (column(last.json()["samples"], "position"), beyond.status_code) == (list(range(72, 88)), 404)


def test_pause_and_resume_follow_the_state_and_refuse_another_run(api):
    path = f"/jobs/{submit(api).json()['id']}"
    assert api.post(f"{path}/resume").status_code == 409
    assert (api.post(f"{path}/pause").json()["state"], api.post(f"{path}/pause").status_code) == ("paused", 409)
    refused = api.post(f"{path}/resume", json={"overrides": {"seed": 1, "train.val_every": 3}})
    assert [line["loc"] for line in refused.json()["detail"]] == [["body", "seed"]]
    job = api.post(f"{path}/resume", json={"overrides": {"workers": {"count": [1, 2]}, "train.val_every": 3}}).json()
    assert (job["state"], job["spec"]["train"]["val_every"]) == ("queued", 3)
    assert job["spec"]["workers"] == {"count": [1, 2], "accelerator": "cpu", "cpus": 1}
    assert (api.post(f"{path}/cancel").status_code, api.post(f"{path}/resume").status_code) == (200, 409)
