"""Every button that changes something does it once, however soon or late a second click follows."""

import time

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import button, chart, press, until
from tests.dashboard.scenes import move, trained
from tests.service.helpers import as_user
from tests.support import document

pytestmark = [pytest.mark.slow, pytest.mark.integration]

# CI uses the longest gap, because by then a different enabled button can be under the pointer.
GAPS_MS = [pytest.param(gap, marks=() if gap == 800 else pytest.mark.thorough) for gap in (0, 50, 150, 400, 600, 800)]


def click_twice(page, box, gap_ms):
    """Click twice in a box. Like a real mouse's, each event carries its own time, however late it is delivered."""
    chromium, start = page.context.new_cdp_session(page), time.time()
    click = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2, "button": "left", "clickCount": 1}
    for moment in (start, start + gap_ms / 1000):
        page.wait_for_timeout(1000 * max(0, moment - time.time()))
        for kind in ("mousePressed", "mouseReleased"):
            chromium.send("Input.dispatchMouseEvent", {"type": kind, "timestamp": moment, **click})
    chromium.detach()


@pytest.mark.parametrize("gap", GAPS_MS)
def test_each_button_acts_once(api, service, text, visit, gap):
    job = trained(api, service, text, "train.checkpoint_every=2", stop_at=4)
    sweep = api.post("/sweeps", json={"spec": document("text"), "grid": {"seed": [1, 2]}}).json()["id"]
    for user in ("one", "two"):
        as_user(api, user, "user")
        api.put(f"/limits/{user}", json={"max_workers": 8})
    page, sent = visit(f"jobs/{job}"), []

    def note(request):
        path = request.url.removeprefix(str(api.base_url)).partition("?")[0]
        if path.endswith("/export") or (request.method != "GET" and not path.endswith(("/plans", "/preview"))):
            sent.append(f"{request.method} {path}")

    def twice(name, *expected, dialogs=0):
        target = button(page, name).first
        expect(target).to_be_enabled()
        target.hover()
        click_twice(page, target.bounding_box(), gap)
        page.wait_for_timeout(1100)  # longer than the page waits for a second click
        expect(page.locator("dialog")).to_have_count(dialogs)
        until(page, lambda: len(sent) >= len(expected))
        assert sent == list(expected), name
        sent.clear()

    def go(address):
        page.evaluate("address => location.hash = `#/${address}`", address)

    def wait_until_loaded():
        """The checkpoints move down as the charts above them are drawn."""
        chart(page, "Workers")
        for words in ("megatron-core", "llama.cpp"):
            expect(page.get_by_text(words)).to_be_visible()

    page.on("request", note)
    wait_until_loaded()
    twice("Pin", f"PUT /jobs/{job}/checkpoints/4/pin")
    twice("Unpin", f"DELETE /jobs/{job}/checkpoints/4/pin")
    twice("Resume", dialogs=1)
    twice("Resume now", f"POST /jobs/{job}/resume")
    move(service, job, "running")  # so it takes a while to pause
    twice("Pause", f"POST /jobs/{job}/pause")
    twice("Cancel", dialogs=1)
    twice("Cancel the job", f"POST /jobs/{job}/cancel")
    twice("Branch", dialogs=1)
    twice("Start the branch", f"POST /jobs/{job}/branch")
    twice("Copy to the editor")
    twice("Submit", "POST /jobs")
    assert len(api.get("/jobs").json()["jobs"]) == 5

    go(f"sweeps/{sweep}")
    expect(page.get_by_role("region", name="Jobs, best first")).to_be_visible()
    twice("Pause", f"POST /sweeps/{sweep}/pause")
    twice("Resume", f"POST /sweeps/{sweep}/resume")
    twice("Cancel", dialogs=1)
    twice("Cancel its jobs", f"POST /sweeps/{sweep}/cancel")

    go("team")
    twice("Change", dialogs=1)
    twice("Save", "PUT /limits/one")
    twice("Remove", dialogs=1)
    twice("Remove the limits", "DELETE /limits/one")
    assert [each["user"] for each in api.get("/limits").json()["limits"]] == ["two"]

    go(f"jobs/{job}")
    wait_until_loaded()
    page.route("**/export?*", lambda _: None)
    twice("Export", f"GET /jobs/{job}/export", dialogs=1)
    with page.expect_event("requestfailed", lambda request: "/export" in request.url):
        press(page, "Close")
