"""Requests that overlap: each change is checked against the row that it read."""

from tests.service.helpers import submit
from tiercel_service.api import branches


def test_a_slow_resume_does_not_undo_an_amendment_that_was_accepted_meanwhile(api, monkeypatch):
    route = f"/jobs/{submit(api).json()['id']}"
    api.post(f"{route}/pause")
    continuation = branches.continuation

    def overtaken(*arguments):
        monkeypatch.setattr(branches, "continuation", continuation)
        api.post(f"{route}/resume", json={"overrides": {"optimizer.lr": 0.0123}}).raise_for_status()
        api.post(f"{route}/pause").raise_for_status()
        return continuation(*arguments)

    monkeypatch.setattr(branches, "continuation", overtaken)
    assert api.post(f"{route}/resume").status_code == 409
    assert api.get(route).json()["spec"]["optimizer"]["lr"] == 0.0123
