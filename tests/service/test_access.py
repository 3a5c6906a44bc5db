"""Which of the machine's files a token can reach, and who else can read the service's own."""

import stat

import pytest
from fastapi.testclient import TestClient

from tests.service.helpers import as_user, submit
from tests.support import document
from tiercel.data.cache import cache_folder
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.settings import Settings


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder such as a service is started in."""
    for name in ("corpus.txt", ".env", ".git/config", ".cache/corpus.txt"):
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"{name} {number}\n" for number in range(2000)))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def service(request, tmp_path, project):
    (tmp_path / "home").mkdir()
    opened = Service.open(Settings(home=tmp_path / "home", data_roots=getattr(request, "param", None)))
    yield opened
    opened.database.close()


@pytest.mark.parametrize("role", ["user", "admin"])
def test_without_roots_only_the_services_own_token_names_files(api, project, role):
    job = api.post("/jobs", json=(spec := document("corpus.txt"))).json()["id"]
    api.post(f"/jobs/{job}/pause")
    _, theirs = as_user(api, "admin" if role == "admin" else "ci", role)
    change = {"overrides": {"data.sources": ["corpus.txt"]}}
    requests = [
        ("/jobs", spec),
        ("/jobs", document(project / "absent.txt")),
        ("/plans", spec),
        ("/sweeps", {"spec": spec, "grid": {"seed": [1, 2]}}),
        (f"/jobs/{job}/preview", change),
        *[(f"/jobs/{job}/resume", change)] * (role == "admin"),
    ]
    for route, body in requests:
        refusal = api.post(route, json=body, **theirs)
        assert (refusal.status_code, "has no data roots" in refusal.text) == (422, True), (route, refusal.text)
        assert str(project) not in refusal.text


def test_a_job_that_was_accepted_is_resumed_with_its_own_files(api):
    job = api.post("/jobs", json=document("corpus.txt")).json()["id"]
    api.post(f"/jobs/{job}/pause")
    assert api.post(f"/jobs/{job}/resume", **as_user(api, "ops", "admin")[1]).json()["state"] == "queued"


@pytest.mark.parametrize("service", ["."], indirect=True)
@pytest.mark.parametrize(
    "key",
    [
        "data.sources=[.env]",
        "data.sources=['.e*']",
        "data.sources=[.git/config]",
        "data.sources=[.git]",
        "data.sources=['.*/config']",
        "data.validation=[.env] data.validation_fraction=0",
        "data.chat_template=./.env",
    ],
)
def test_no_token_reaches_a_hidden_file(api, key):
    refusal = submit(api, "data.sources=[corpus.txt]", *key.split())
    assert (refusal.status_code, "is hidden" in refusal.text) == (422, True), refusal.text


def test_named_roots_serve_every_user_and_may_be_hidden_folders_or_link_to_them(tmp_path, project):
    (project / "annexed.txt").symlink_to(project / ".git" / "config")
    service = Service.open(Settings(home=tmp_path, data_roots=f"{project}:{project / '.cache'}"))
    with TestClient(create_app(service), headers={"Authorization": f"Bearer {service.token}"}) as api:
        _, theirs = as_user(api, "ci", "user")
        for source in ("corpus.txt", ".cache/corpus.txt", "annexed.txt"):
            assert api.post("/jobs", json=document(source), **theirs).status_code == 201, source
    service.database.close()


@pytest.mark.parametrize(
    ("variable", "before", "after"),
    [
        ("TIERCEL_HOME", None, 0o700),
        ("TIERCEL_HOME", 0o755, 0o700),
        ("TIERCEL_HOME", 0o2770, 0o2770),
        ("TIERCEL_HOME", 0o1777, 0o1777),
        ("TIERCEL_STORE", 0o755, 0o755),
    ],
)
def test_the_home_is_private_unless_it_is_shared_on_purpose(tmp_path, monkeypatch, variable, before, after):
    monkeypatch.delenv("TIERCEL_STORE", raising=False)
    monkeypatch.setenv(variable, str(folder := tmp_path / "folder"))
    if before:
        folder.mkdir()
        folder.chmod(before)
    assert str(cache_folder()) == str(folder / "cache")
    assert stat.S_IMODE(folder.stat().st_mode) == after
