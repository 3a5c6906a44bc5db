import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.service.helpers import catch_up, submit
from tests.support import SPIKY, run_job
from tiercel.errors import InputError
from tiercel.ray_cluster.capacity import Capacity
from tiercel_service.cluster.state import ClusterState
from tiercel_service.jobs import webhook
from tiercel_service.jobs.backoff import Backoff
from tiercel_service.jobs.queue import advance_queue
from tiercel_service.jobs.webhook import Webhook
from tiercel_service.settings import Settings


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.endswith("/slowly"):
                with suppress(OSError):
                    for byte in b"HTTP/1.1 200 OK\r\nServer: " + b"a" * 40 + b"\r\n\r\n":
                        self.wfile.write(bytes([byte]))
                        time.sleep(0.05)
                return
            status = server.statuses.pop(0) if server.statuses else 200
            server.taken += [body] * (status == 200)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.statuses, server.taken = f"http://127.0.0.1:{server.server_port}/secret", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_notices_come_in_order_through_failures_and_a_restart_and_keep_text_as_text(
    api, service, receiver, monkeypatch
):
    jobs = [submit(api, f"name='{name}'").json()["id"] for name in ("<!channel> & <https://a|b>", "refused", "last")]
    for job in jobs:
        api.post(f"/jobs/{job}/cancel")
    receiver.statuses = [503, 429, 200, 400]
    Webhook(receiver.url, service.database).deliver()
    assert (receiver.taken, receiver.statuses) == ([], [429, 200, 400])
    monkeypatch.setattr(webhook, "BACKOFF", Backoff(0, 0))
    for _ in range(2):
        Webhook(receiver.url, service.database).deliver()
    assert [body["metadata"]["event_payload"]["job"] for body in receiver.taken] == [jobs[0], jobs[2]]
    assert receiver.taken[0]["text"].startswith("admin's job &lt;!channel&gt; &amp; &lt;https://a|b&gt; (job-")
    assert "<" not in json.dumps(receiver.taken)


def cancelled_jobs(api, count):
    jobs = [submit(api).json()["id"] for _ in range(count)]
    for job in jobs:
        api.post(f"/jobs/{job}/cancel")
    return jobs


def jobs_told_of(receiver):
    return [body["metadata"]["event_payload"]["job"] for body in receiver.taken]


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_a_refused_notice_holds_up_no_other_and_is_tried_again(api, service, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "BACKOFF", Backoff(0, 0))
    jobs, receiver.statuses = cancelled_jobs(api, 2), [403]
    (hook := Webhook(receiver.url, service.database)).deliver()
    assert jobs_told_of(receiver) == [jobs[1]]
    hook.deliver()
    assert jobs_told_of(receiver) == [jobs[1], jobs[0]]


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_an_answer_that_comes_a_byte_at_a_time_is_given_up(api, service, receiver, monkeypatch):
    jobs = cancelled_jobs(api, 1)
    with monkeypatch.context() as patch:
        patch.setattr(webhook, "DEADLINE_S", 1)
        Webhook(f"{receiver.url}/slowly", service.database).deliver()
    Webhook(receiver.url, service.database).deliver()
    assert jobs_told_of(receiver) == jobs


@pytest.mark.slow
def test_a_spike_and_its_restart_are_told_once_and_not_again_by_a_branch(api, service, receiver, spiky):
    keys = (*SPIKY, "train.on_spike=rollback")
    job = submit(api, *keys, f"data.sources=[{spiky}]").json()["id"]
    advance_queue(service.database, ClusterState(Capacity([{"CPU": 1}], [{"CPU": 1}]), False))
    run_job(service.settings.run_dir(job), spiky, *keys)
    catch_up(service, job)
    api.post(f"/jobs/{job}/branch", json={"overrides": {"train.max_steps": 60}}).raise_for_status()
    Webhook(receiver.url, service.database).deliver()
    assert [body["metadata"]["event_payload"]["event"] for body in receiver.taken] == ["spiked", "restarted"]
    marks = api.get(f"/jobs/{job}/history").json()["marks"]
    assert [(mark["kind"], mark["step"]) for mark in marks] == [
        ("checkpoint", 30),
        ("checkpoint", 50),
        ("spike", 36),
        ("restart", 30),
    ]


def test_a_bad_url_is_refused_without_being_shown():
    with pytest.raises(InputError, match=r"^TIERCEL_WEBHOOK_URL: write it as https://HOST/PATH, or unset it$"):
        Settings(webhook_url="hooks.example/secret").resolve_webhook_url()


def test_the_pause_doubles_up_to_its_limit():
    assert [webhook.BACKOFF.pause_s(failures) for failures in (0, 1, 8, 9, 10_000)] == [1, 2, 256, 300, 300]
