"""A service on each real database. No scheduler runs, so jobs stay queued."""

import pytest
from fastapi.testclient import TestClient

from tests.postgres import Postgres
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.settings import Settings


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def service(request, tmp_path, text):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    opened = Service.open(Settings(home=tmp_path, data_roots=f"{text.parent}:{tmp_path}", database_url=url))
    yield opened
    opened.database.close()


@pytest.fixture
def api(service):
    with TestClient(create_app(service), headers={"Authorization": f"Bearer {service.token}"}) as client:
        yield client
