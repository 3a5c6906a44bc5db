"""Connections and transactions, on SQLite or PostgreSQL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from tiercel.errors import InputError
from tiercel_service.db.leadership import SILENCE_S, Leadership

_WRITER_LOCK = 0x7469657201  # PostgreSQL's advisory locks are named by numbers
# By default either end takes over two hours to notice that the other has vanished.
_KEEPALIVES = {"keepalives_idle": 5, "keepalives_interval": 5, "keepalives_count": 3}
_CONNECTION = {"connect_timeout": 10, "tcp_user_timeout": SILENCE_S * 1000, **_KEEPALIVES}
_SESSION = {"tcp_user_timeout": SILENCE_S * 1000, **{f"tcp_{name}": value for name, value in _KEEPALIVES.items()}}


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # `_begin_sqlite` opens transactions, not the driver
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def _configure_postgresql(connection: Any, _: Any) -> None:
    connection.execute("; ".join(f"SET {name} = {value}" for name, value in _SESSION.items()))
    connection.commit()


def _begin_postgresql(connection: Connection) -> None:
    """Writers take turns as in SQLite, so events also commit in the order of their ids."""
    if connection.get_execution_options().get("writes"):
        limit = f"SET LOCAL idle_in_transaction_session_timeout = '{SILENCE_S}s'"  # for a writer that has vanished
        connection.exec_driver_sql(f"{limit}; SELECT pg_advisory_xact_lock({_WRITER_LOCK})")


class Database:
    """Opening it brings the schema up to date."""

    def __init__(self, url: str) -> None:
        self.is_shared = not url.startswith("sqlite")  # by any number of replicas
        if self.is_shared:
            self.engine = create_engine(url, pool_pre_ping=True, connect_args=_CONNECTION)
            event.listen(self.engine, "connect", _configure_postgresql)
            event.listen(self.engine, "begin", _begin_postgresql)
            self._reader: Engine = self.engine.execution_options(isolation_level="REPEATABLE READ")
        else:
            self.engine = self._reader = create_engine(url, connect_args={"timeout": 30})
            event.listen(self.engine, "connect", _configure_sqlite)
            event.listen(self.engine, "begin", _begin_sqlite)
        self._writer = self.engine.execution_options(writes=True)
        self._turn = threading.Lock()  # SQLite's own waiting is by sleeping, and starves some writers
        self._leadership: Leadership | None = None
        self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """One consistent view."""
        with Session(self._reader) as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """Writers take turns from their first read on, so what they read still holds when they commit."""
        turn = nullcontext() if self.is_shared else self._turn
        with turn, Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session

    def leads(self) -> bool:
        """Whether this replica is the one that schedules. The server frees the place when its holder falls silent."""
        if not self.is_shared:
            return True
        self._leadership = self._leadership or Leadership(self.engine)
        return self._leadership.is_held

    def close(self) -> None:
        if self._leadership:
            self._leadership.close()
        self.engine.dispose()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        shown = self.engine.url.set(query={})  # it hides its own password, but not one in the query
        try:
            with self._writer.begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError as error:
            raise InputError(f"{shown} is from a newer release ({error}); upgrade Tiercel") from None
        except DBAPIError as error:
            raise InputError(f"TIERCEL_DATABASE_URL: cannot open {shown}: {error.orig}") from None
