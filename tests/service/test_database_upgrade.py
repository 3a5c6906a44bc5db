"""A database at release 0.2.0's revision, opened by this release."""

import json
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tiercel_service.db import migrations
from tiercel_service.db.curves import marks
from tiercel_service.db.database import Database
from tiercel_service.db.queries import events_after, get_job
from tiercel_service.db.tables import EventRow
from tiercel_service.settings import Settings


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def upgraded(request, tmp_path):
    """Give a function that stores `(kind, step, data)` events at revision 0002, and opens the database."""
    given = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    url = Settings(home=tmp_path, database_url=given).resolve_database_url()
    opened = []

    def upgrade(events, started_at=()):
        config = Config()
        config.set_main_option("script_location", str(Path(migrations.__file__).parent))
        insert = sa.text(
            "INSERT INTO events (job_id, kind, attempt, step, abandoned, height, validated, data) "
            "VALUES ('job', :kind, 1, :step, false, 1.5, false, :data)"
        )
        engine = sa.create_engine(url)
        with engine.begin() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "0002")
            for kind, step, data in events:
                connection.execute(insert, {"kind": kind, "step": step, "data": json.dumps(data)})
            jobs = sa.Table("jobs", sa.MetaData(), autoload_with=connection)
            required = [each for each in jobs.c if not (each.nullable or each.primary_key or each.server_default)]
            blank = {each.name: "" if isinstance(each.type, sa.String) else 0 for each in required}
            for number, time in enumerate(started_at):
                own = {"id": f"job-{number}", "started_at": time, "spec": {"data": {}}}
                connection.execute(sa.insert(jobs).values(blank | own))
        engine.dispose()
        opened.append(Database(url))
        return opened[-1]

    yield upgrade
    for database in opened:
        database.close()


def test_the_peaks_go_and_the_events_keep_their_ids_which_are_never_reused(upgraded):
    database = upgraded([("metrics", step, {"loss": 1.5}) for step in (1, 2)])
    assert "peaks" not in sa.inspect(database.engine).get_table_names()
    with database.writing() as session:
        session.execute(sa.delete(EventRow).filter_by(step=2))
        session.add(EventRow(job_id="job", kind="metrics", attempt=1, step=3, data={}))
    with database.reading() as session:
        assert [(row.id, row.data) for row in events_after(session, "job", 0, 10)] == [(1, {"loss": 1.5}), (3, {})]


def test_a_stored_change_of_phase_is_no_restart(upgraded):
    states = [(0, "queued", None), (0, "running", None)]
    for step, reason in ((3, "phase anneal begins"), (5, "restarting: worker 1 died"), (7, "phase 2 begins")):
        states += [(step, "starting", reason), (step, "running", None)]
    database = upgraded([("state", step, {"state": state, "reason": reason}) for step, state, reason in states])
    with database.reading() as session:
        assert marks(session, "job", 10) == [{"kind": "restart", "step": 5, "reason": "worker 1 died"}]


def test_only_a_job_that_has_never_had_workers_will_get_a_goodput(upgraded):
    with upgraded([], started_at=[None, 1e9]).reading() as session:
        jobs = [get_job(session, f"job-{number}") for number in (0, 1)]
        assert [(job.useful_hours, job.goodput) for job in jobs] == [(0, None), (None, None)]
