"""Which of the replicas on one PostgreSQL schedules: the one whose session holds a lock."""

import threading
import time

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

SILENCE_S = 20  # after which the server ends a session that holds a lock
_LOCK = 0x7469657202  # advisory locks are named by numbers
_RENEW_EVERY_S = 0.5


class Leadership:
    """A thread keeps the session talking, so that a slow call to Ray does not cost the lead, but a cut link does."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self._held_until = 0.0
        self._tried, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="leadership", daemon=True)
        self._thread.start()

    @property
    def is_held(self) -> bool:
        """It turns false well before the server can give the lock to another."""
        self._tried.wait(SILENCE_S)
        return time.monotonic() < self._held_until

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2 * _RENEW_EVERY_S)  # it may hang on a cut link

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                with self._engine.connect() as connection:
                    try:
                        self._contend(connection)
                    finally:
                        self._held_until = 0.0
                        connection.invalidate()  # its lock and its time-out must not go back into the pool
            except DBAPIError:
                self._tried.set()
                self._closing.wait(_RENEW_EVERY_S)

    def _contend(self, connection: Connection) -> None:
        if (connection.dialect.server_version_info or ()) >= (14,):  # older servers have only the keepalives
            connection.exec_driver_sql(f"SET idle_session_timeout = '{SILENCE_S}s'")
        has_lock = False
        while not self._closing.is_set():
            asked_at, query = time.monotonic(), "SELECT true" if has_lock else f"SELECT pg_try_advisory_lock({_LOCK})"
            if has_lock := bool(connection.exec_driver_sql(query).scalar()):
                self._held_until = asked_at + SILENCE_S / 2
            self._tried.set()
            self._closing.wait(_RENEW_EVERY_S)
