import threading
import time

import pytest

from tests.support import document, wait_for
from tiercel.launch.local import LocalLauncher
from tiercel.launch.watchdog import Watchdog
from tiercel.runs.attempt import Attempt
from tiercel.runs.folder import RunFolder
from tiercel.runs.heartbeats import Heartbeat
from tiercel.spec.validation import validate_spec


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_stop_kills_only_workers_that_have_not_begun_however_recently_they_did(tmp_path, text, has_begun):
    attempt, stopping = Attempt(validate_spec(document(text)), RunFolder(tmp_path), 1, 1, 0, None), threading.Event()
    attempt.open()
    with Watchdog(attempt, LocalLauncher(), stopping) as watchdog:
        time.sleep(0.2)  # it has listened once, and will not again for a second
        if has_begun:
            with Heartbeat(attempt, 0):
                wait_for((attempt.scratch / "rank-0").exists, "a beat")
        stopping.set()
        wait_for(attempt.stop_is_requested, "the request")
    assert watchdog.has_aborted != has_begun
