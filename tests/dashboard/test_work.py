"""Nothing that the reader has done is lost."""

import random
import threading

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import TWO_FRAMES, hold, press, until
from tests.dashboard.scenes import move
from tests.service.helpers import as_user, submit
from tests.support import document
from tiercel import JobSpec
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.records import enqueue, new_job

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def test_the_list_keeps_clicks_selection_focus_and_place_while_500_jobs_change(service, text, visit):
    spec, rng, done = JobSpec.parse(document(text)), random.Random(0), threading.Event()
    with service.database.writing() as session:
        named = (spec.model_copy(update={"name": f"run {n} " + "long" * 60 * (n % 2)}) for n in range(500))
        jobs = [enqueue(session, new_job(f"user{n % 2}", None, None), each).id for n, each in enumerate(named)]

    def churn():
        while not done.wait(0.02):
            move(
                service,
                rng.choice(jobs[400:] * 4 + jobs),
                *rng.choice([("queued", "wait " * 50), ("paused", None)]),
            )

    page = visit()
    thread = threading.Thread(target=churn)
    thread.start()
    try:
        press(page, "Older")
        expect(page.locator("tbody a").first).to_contain_text("run 449")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        boxes = page.get_by_role("checkbox")
        for place in range(30, 33):
            boxes.nth(place).click(delay=700)
        page.evaluate("getSelection().selectAllChildren(document.querySelectorAll('tbody tr')[31].cells[1])")
        look = """[scrollY, `${getSelection()}`, document.activeElement.value,
            document.querySelectorAll(":checked:is(input)").length]"""
        before, rows = page.evaluate(look), page.locator("tbody").inner_text()
        until(page, lambda: page.locator("tbody").inner_text() != rows)
        assert page.evaluate(look) == before
        assert (before[0] > 0, "run 418" in before[1], before[2:]) == (True, True, [jobs[417], 3])

        page.locator("tbody a").nth(31).click(delay=1200)
        expect(page.locator("h1")).to_have_text("run 418")
        page.go_back()
        until(page, lambda: page.evaluate("scrollY") == before[0])
        expect(page.locator("input:checked")).to_have_count(3)
    finally:
        done.set()
        thread.join()
    page.get_by_label("Search").fill('"RUN 42" owner:user1')
    expect(page.locator("tbody a")).to_have_count(5)
    page.get_by_label("Search").fill("%")
    expect(page.get_by_text("No job matches.")).to_be_visible()


@pytest.mark.parametrize("reader_scrolls", [False, True])
def test_back_keeps_its_place_when_a_part_above_it_answers_late(service, text, visit, reader_scrolls):
    spec = JobSpec.parse(document(text))
    with service.database.writing() as session:
        for n in range(50):
            enqueue(session, new_job("user", None, None), spec.model_copy(update={"name": f"run {n}"}))
    page = visit()
    link, figures = page.get_by_role("link", name="run 20", exact=True), page.locator(".figures")
    expect(figures).to_contain_text("Nodes")
    link.evaluate("link => link.scrollIntoView({block: 'center'})")
    place = link.bounding_box()["y"]
    link.click()
    expect(page.locator("h1")).to_have_text("run 20")

    cluster = hold(page, "**/cluster")
    page.go_back()
    until(page, lambda: page.evaluate("scrollY"))
    if reader_scrolls:
        page.evaluate("scrollBy(0, 200)")
        page.evaluate(TWO_FRAMES)
        place = link.bounding_box()["y"]
    cluster().continue_()
    expect(figures).to_contain_text("Nodes")
    page.evaluate(TWO_FRAMES)
    assert link.bounding_box()["y"] == pytest.approx(place, abs=1)


def test_nobody_sees_a_button_that_would_be_refused(api, service, visit):
    (one, mine), (two, _), (viewer, _) = (
        as_user(api, *who) for who in (("one", "user"), ("two", "user"), ("v", "viewer"))
    )
    job = submit(api, **mine).json()["id"]
    api.post(f"/jobs/{job}/pause")
    for token, enabled in ((one, ["Cancel", "Copy to the editor"]), (two, ["Copy to the editor"]), (viewer, [])):
        page = visit(f"jobs/{job}", token["token"])
        expect(page.get_by_text("only an admin can resume it")).to_be_visible()
        expect(page.locator("main button:enabled:visible")).to_have_text(enabled)
        page.close()

    page = visit("team")
    press(page, "Set limits")
    page.get_by_label("User, or").fill("*")
    page.get_by_label("Highest priority").fill("3")
    press(page, "Save")
    expect(page.get_by_role("region", name="Limits")).to_contain_text("Everyone elsenone3")
    page.wait_for_timeout(1000)
    press(page, "Set limits")
    page.get_by_label("User, or").fill("on")
    page.get_by_label("Most workers").fill("4")
    press(page, "Save")
    expect(page.locator("dialog .bad")).to_contain_text("There is no user “on”")
    page.get_by_label("User, or").fill("one")
    press(page, "Save")
    expect(page.get_by_role("region", name="Limits")).to_contain_text("one43")
    move(service, job, "failed", "a worker ran out of memory")
    page.evaluate("job => location.hash = `#/jobs/${job}`", job)
    expect(page.locator("main > *").nth(1)).to_contain_text("Why it faileda worker ran out of memoryWhat to do next")


def test_a_jobs_page_has_its_goodput_and_a_stall_even_at_no_tokens_per_second(api, service, visit):
    name = submit(api).json()["id"]
    page = visit(f"jobs/{name}")
    goodput = page.locator(".figures .card", has_text="Goodput")
    expect(goodput).to_have_text("Goodput\N{EN DASH}")
    with service.database.writing() as session:
        job = get_job(session, name)
        job.state, job.stepped_at, job.goodput = "running", 1.0, 0.875
        job.global_batch_size, job.tokens_per_second = 4, 0.0
    page.reload()
    expect(goodput).to_contain_text("87.5%")
    expect(page.locator(".state.silent")).to_have_text("no steps")
