"""Tokens, filters, branches, deletion and plans through the API."""

import json
import subprocess
import sys
from typing import get_args

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from tests.service.helpers import as_user, catch_up, record_steps, submit
from tests.support import column, document, run_job
from tiercel_service import shapes
from tiercel_service.api.app import create_app
from tiercel_service.api.schemas import Role
from tiercel_service.jobs.lifecycle import FINISHED, State


def test_roles_and_revocation(api, service):
    (token, one), (_, two), (_, viewer) = (
        as_user(api, *who) for who in (("one", "user"), ("two", "user"), ("v", "viewer"))
    )
    job = submit(api, **one).json()
    path = f"/jobs/{job['id']}"
    assert (job["owner"], api.get(path, **viewer).status_code, submit(api, **viewer).status_code) == ("one", 200, 403)
    for method, route in (("POST", "/pause"), ("POST", "/resume"), ("POST", "/cancel"), ("DELETE", "")):
        assert [api.request(method, path + route, **who).status_code for who in (two, viewer, one)] == [403, 403, 200]
    assert api.post(f"/jobs/{submit(api, **two).json()['id']}/cancel").status_code == 200
    assert {api.request(method, "/tokens", **one).status_code for method in ("GET", "POST")} == {403}

    with service.database.engine.connect() as connection:
        stored = str(connection.exec_driver_sql("SELECT * FROM tokens").all())
    assert token["token"] not in stored + api.get("/tokens").text
    assert api.delete(f"/tokens/{token['id']}").json()["revoked_at"]
    assert api.get("/jobs", **one).status_code == 401


def test_an_idempotency_key_is_its_owners_own(api):
    _, other = as_user(api, "other", "user")
    ids = {submit(api, headers={**who, "Idempotency-Key": "k"}).json()["id"] for who in ({}, other["headers"])}
    assert len(ids) == 2


@pytest.mark.parametrize("key", ["data.sources", "data.validation", "data.tokenizer"])
def test_no_path_reaches_the_services_secrets_or_leaves_the_roots(api, service, key):
    for path, message in ((service.settings.token_file, "the service's own"), (__file__, "outside the data roots")):
        assert message in submit(api, f"{key}={path}", "data.validation_fraction=null").text


def test_filters(api):
    ids = [submit(api, f"labels={labels}").json()["id"] for labels in ("{a: 1, 'b\"': x=y}", "{a: 1}", "{a: 2}")]

    def listed(**query):
        return column(api.get("/jobs", params=query).json()["jobs"], "id")[::-1]

    assert (listed(label="a=1"), listed(label=["a=1", 'b"=x=y']), listed(owner="nobody")) == (ids[:2], ids[:1], [])
    api.delete(f"/jobs/{ids[0]}")
    assert listed(label="a=1", owner="admin") == ids[1:2]


@pytest.mark.slow
def test_a_branch_inherits_its_curve_and_outlives_its_parent(api, service, text):
    keys = ("optimizer={lr: 3e-4, decay: constant}", "train.max_steps=12", "train.checkpoint_every=5")
    parent = submit(api, *keys).json()["id"]
    assert api.post(f"/jobs/{parent}/branch").status_code == 409
    records = run_job(service.settings.run_dir(parent), text, *keys)
    catch_up(service, parent)

    def branch(**body):
        return api.post(f"/jobs/{parent}/branch", json=body, headers={"Idempotency-Key": json.dumps(body)})

    assert "it has 8, 10, 12" in branch(step=9).json()["detail"]
    assert branch(step=10, overrides={"model.hidden_size": 64}).json()["detail"][0]["loc"] == [
        "body",
        "model",
        "hidden_size",
    ]
    job, again = (branch(step=10, overrides={"optimizer": {"lr": 3e-5}}).json() for _ in range(2))
    assert (job["id"], job["parent"], job["parent_step"], job["step"], job["state"]) == (
        again["id"],
        parent,
        10,
        10,
        "queued",
    )
    assert api.delete(f"/jobs/{parent}").status_code == 200
    assert [path.name for path in (service.settings.home / "runs").iterdir()] == [job["id"]]

    own = run_job(service.settings.run_dir(job["id"]), text, *keys, "optimizer.lr=3e-5")
    catch_up(service, job["id"])
    assert api.get(f"/jobs/{job['id']}/metrics").json()["metrics"] == [*records[:10], *own[10:]]
    assert (own[10]["loss"], own[10]["lr"]) == (records[10]["loss"], 3e-5)


def test_a_plan_queues_nothing(api):
    plan = api.post("/plans", json=document("text")).json()
    assert (plan["total_steps"], plan["total_samples"], plan["cluster"]["fits"]) == (10, 88, None)
    assert api.get("/jobs").json()["jobs"] == []


_BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{f'*{old}, ' * 9}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("[" * 100_000, "more than 32 deep"),
        ('{"a": ' * 40 + "1" + "}" * 40, "more than 32 deep"),
        ("a: " + "[" * 50_000, "more than 32 deep"),
        (_BOMB, "more than 100000 values"),
        ("# comment\n" * 90_000, "at most 262,144 characters"),
        (json.dumps(document("text", "model.num_layers=1000000000")), "4096"),
        (
            json.dumps(
                document(
                    "text",
                    "batch={seq_length: 8, micro_batch_size: 1, global_batch_size: 1e7}",
                    "batch.rampup_batch_size=[1, 1, 1e9]",
                )
            ),
            "at most 10000 sizes",
        ),
    ],
    ids=range(7),
)
def test_absurd_requests_are_refused_against_stated_limits(api, body, limit):
    for route in ("/jobs", "/plans"):
        response = api.post(route, content=body)
        assert (response.status_code, limit in response.text) == (422, True), response.text


def test_the_clients_types_are_the_servers(api):
    described = api.get("/openapi.json").json()["components"]["schemas"]
    for shape in (shapes.Job, shapes.Sweep, shapes.Checkpoint, shapes.IssuedToken, shapes.RevokedToken):
        assert described[shape.__name__]["required"] == list(shape.__annotations__)
    assert get_args(shapes.JobState) == tuple(State)
    assert get_args(shapes.RoleName) == tuple(Role)
    assert shapes.FINISHED == FINISHED


@pytest.mark.parametrize(("module", "heavy"), [("shapes", "pydantic"), ("client", "fastapi sqlalchemy torch")])
def test_the_shared_types_keep_the_client_light(module, heavy):
    script = f"import sys, tiercel_service.{module}; sys.exit(any(name in sys.modules for name in sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", script, *heavy.split()], check=True)


@pytest.fixture
def described(service, api):
    """With ids that exist, so that the routes get past their 404."""
    job = submit(api).json()["id"]
    record_steps(service, job, {1: 1.0, 2: None})
    api.post(f"/jobs/{job}/cancel")
    return schemathesis.openapi.from_asgi("/openapi.json", create_app(service)), job


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(described, service):
    schema, job = described
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    for operation in operations:
        if operation.path == "/readyz":  # its 503 is the right answer here
            continue
        cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))

        @settings(max_examples=12, suppress_health_check=list(HealthCheck))
        @given(cases, st.booleans())
        def check(case, exists):
            if exists and "job_id" in (case.path_parameters or ()) and case.method == "GET":
                case.path_parameters["job_id"] = job
            case.call_and_validate(headers={"Authorization": f"Bearer {service.token}"}, checks=[not_a_server_error])

        check()
