"""Requests that hang, fail or are answered late: the page says so, recovers, and loses nothing."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import button, hold, press, sign_in, until
from tests.dashboard.scenes import move, swept, trained
from tests.service.helpers import submit

pytestmark = [pytest.mark.slow, pytest.mark.integration]

API = re.compile(r"^http://[^/]+/(?!static/)\w")
WATCHED = ("moe={num_experts: 4}", "train.diagnostics_every=2", "train.sample_prompts=[a]", "train.sample_tokens=2")
SAID = {"hangs": "has not answered in time", "fails": "not up to date", "is late": "Waiting for the service"}
FAULTS = ["fails", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("hangs", "is late"))]
# A message can come and go between two looks at the banner, so the page records each with the heading above it.
RECORD_BANNER = """() => {
    window.said = [];
    const banner = document.querySelector("#trouble");
    const record = () => banner.hidden || said.push([document.querySelector("h1")?.innerText, banner.innerText]);
    new MutationObserver(record).observe(banner, { attributes: true, childList: true, subtree: true });
}"""


class Network:
    """Spoils the first request to each path in one way."""

    def __init__(self, page, fault):
        self.page, self.fault, self.spoiled, self.held = page, fault, set(), []
        page.route(API, self._handle)

    def _handle(self, route):
        path = route.request.url.partition("?")[0]
        if path in self.spoiled:
            return route.continue_()
        self.spoiled.add(path)
        if self.fault == "fails":
            return route.fulfill(status=503, json={"detail": "the database cannot be read"})
        return self.held.append((time.monotonic() + (3 if self.fault == "is late" else 10**6), route))

    def deliver(self):
        for each in [each for each in self.held if each[0] < time.monotonic()]:
            self.held.remove(each)
            each[1].continue_()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_page_says_what_is_wrong_and_recovers(api, service, text, visit, fault):
    job, sweep = trained(api, service, text, *WATCHED), swept(api, service, text, [1e-3, 1e-2])
    of_a_job = ["Every step is drawn", "Each cell has", "What the model writes", "Capacity advisor", "Kept as"]
    pages = {
        "sweeps": ["2 succeeded"],
        "": ["rates", "Nodes"],
        f"jobs/{job}": [*of_a_job, "megatron-core", "llama.cpp", "submit", "Nothing has been printed"],
        f"sweeps/{sweep['id']}": ["Ranked on", "Every step is drawn"],
        f"compare/{','.join(sweep['points'])}": ["optimizer.lr", "Every step is drawn"],
        "team": ["Worker-hours", "None are set"],
    }
    page = visit("new")
    expect(page.locator("#who")).to_have_text("admin (admin)")
    network, banner = Network(page, fault), page.locator("#trouble")
    page.evaluate(RECORD_BANNER)
    for address, words in pages.items():
        page.evaluate("address => { said = []; location.hash = `#/${address}`; }", address)
        network.spoiled.clear()

        def has_recovered(words=words):
            network.deliver()
            has_said = any(SAID[fault] in message for _, message in page.evaluate("said"))
            shown = page.locator("main").inner_text()
            return has_said and banner.is_hidden() and all(each in shown for each in words)

        until(page, has_recovered, seconds=120)


@pytest.mark.parametrize("fault", FAULTS)
def test_signing_in_says_what_is_wrong_and_keeps_the_token(service, visit, fault):
    page = visit("team", token=None)
    page.evaluate(RECORD_BANNER)
    network = Network(page, fault)
    sign_in(page, service.token)

    def is_signed_in():
        network.deliver()
        return "None are set" in page.locator("main").inner_text()

    until(page, is_signed_in, seconds=120)
    said = page.evaluate("said")
    assert any(heading == "Signing in…" and SAID[fault] in message for heading, message in said), said


def test_a_log_that_hangs_freezes_nothing_and_an_old_answer_undoes_no_pause(api, service, visit):
    job, held = submit(api).json()["id"], []
    page = visit()
    page.route("**/logs?*", lambda _: None)
    page.get_by_role("link", name=job).click()
    expect(page.locator("#trouble")).to_contain_text("Waiting for the service")
    move(service, job, "running")
    expect(page.locator(".state")).to_have_text("running")

    page.route(f"**/jobs/{job}", lambda route: held.append((route, route.fetch())))
    until(page, lambda: held)
    press(page, "Pause")
    expect(page.locator(".state")).to_have_text("stopping")
    held[0][0].fulfill(response=held[0][1])
    until(page, lambda: len(held) > 1)
    assert page.locator(".state").inner_text() == "stopping"


def test_the_editor_and_a_form_keep_their_text_and_report_a_late_outcome(api, service, text, visit):
    job = trained(api, service, text, stop_at=4)
    page = visit("new")
    spec = "model: {num_layers: 1, hidden_size: 32, num_attention_heads: 1}\nbatch: {seq_length: 32}\n"
    spec += "data: {sources: [text]}\ntrain: {max_steps: 1}"
    # The editor may still ask for the plan of the example that it opened with, which is not the one to hold.
    page.route("**/plans?*", lambda route: None if route.request.post_data == spec else route.fallback())
    page.get_by_label("Spec").fill(spec)
    expect(page.locator("#trouble")).to_contain_text("Waiting for the service")
    page.get_by_label("Spec").fill(spec + "\n")
    page.route("**/jobs", lambda route: (route.fetch(), route.abort()), times=1)  # only the answer is lost
    press(page, "Submit")
    expect(page.locator(".problems")).to_contain_text("cannot be reached")
    api.post(f"/jobs/{api.get('/jobs').json()['jobs'][0]['id']}/cancel")

    submission = hold(page, "**/jobs")
    press(page, "Submit")
    page.evaluate("job => location.hash = `#/jobs/${job}`", job)
    press(page, "Branch")
    page.get_by_label("Overrides").fill("optimizer.lr=1e-5")
    submission().continue_()
    expect(page.locator("#trouble")).to_contain_text("Your job has been queued")
    assert [each["state"] for each in api.get("/jobs").json()["jobs"]] == ["queued", "cancelled", "paused"]

    page.reload()
    branch = hold(page, "**/branch")
    press(page, "Branch")
    expect(page.get_by_label("Overrides")).to_have_value("optimizer.lr=1e-5")
    press(page, "Start the branch")
    expect(button(page, "Start the branch")).to_be_disabled()
    page.keyboard.press("Escape")
    branch().fulfill(status=507, json={"detail": "the disk is full"})
    expect(page.locator("#trouble")).to_contain_text("“Start the branch” did not work: the disk is full")


def test_a_sweep_says_which_jobs_its_resume_has_left_and_why(api, service, visit):
    spec = submit(api).json()["spec"]
    sweep = api.post("/sweeps", json={"spec": spec, "grid": {"workers.count": [1, 2]}}).json()
    api.post(f"/sweeps/{sweep['id']}/pause")
    api.put("/limits/*", json={"max_workers": 1})
    page = visit(f"sweeps/{sweep['id']}")
    press(page, "Resume")
    expect(page.locator(".notice", has_text="stays paused")).to_contain_text("is over admin's max_workers of 1")
    move(service, sweep["jobs"][0]["id"], "failed", "a worker ran out of memory")
    expect(page.get_by_role("region", name="Jobs, best first")).to_contain_text("a worker ran out of memory")
