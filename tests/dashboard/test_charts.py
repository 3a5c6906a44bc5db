import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import PHONE, TWO_FRAMES, button, chart, drawn, hold, pixel, press, section, tab_to, until
from tests.dashboard.scenes import long_run, swept, tuned

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def loss_with_checkpoints(page, mark="milestone"):
    """The curves do not wait for a store that is slow to list its checkpoints."""
    until(page, lambda: any(line["name"] == mark for line in drawn(page, "Loss")))
    return drawn(page, "Loss")


@pytest.mark.parametrize(
    "steps", [20_000, pytest.param(1_000_000, marks=[pytest.mark.thorough, pytest.mark.timeout(1800)])]
)
def test_a_long_run_shows_its_trend_and_every_spike_and_leads_to_their_text(api, service, text, visit, steps):
    spike, broken = steps * 3 // 5 + 7, steps // 4
    job = long_run(api, service, text, steps, {spike: {"grad_norm": 5.0, "loss": 2.7}, broken: {"loss": None}})
    page = visit(f"jobs/{job}")
    mean, low, high, *marks = loss_with_checkpoints(page)
    assert mean["y"][1:-1] == pytest.approx([2] * (len(mean["y"]) - 2), abs=0.025)  # one has the spike
    assert (min(low["y"]) < 1.94, max(high["y"][1:]) > 2.06) == (True, True)
    assert {mark["name"]: mark["x"] for mark in marks} == {
        "milestone": [2],  # before the spike
        "spike": [spike],
        "not finite": [broken],
        "no steps since": [steps],
    }
    expect(page.get_by_text(re.compile(r"No step for [123]\d"))).to_be_visible()
    expect(page.locator(".figures .card").first).to_have_text(f"Step{steps:,}of {steps + 1:,}")

    def reads_the_spike(page):
        expect(page.get_by_role("heading", name=f"The samples of step {spike:,}")).to_be_visible()
        expect(page.locator("dialog pre").first).to_contain_text(" times ")
        page.keyboard.press("Escape")

    x, y = pixel(page, "Gradient norm", spike, 3.5)
    page.mouse.move(x, y)
    tooltip = rf"the mean of steps [\d,]+ to [\d,]+highest 5 at step {spike:,}"
    expect(chart(page, "Gradient norm").locator(".hovertext")).to_contain_text(re.compile(tooltip))
    page.mouse.click(x + 3, y)
    press(page, "Read its text")
    reads_the_spike(page)

    while len(whole := drawn(page, "Gradient norm")) > 1:  # a band is drawn until every step is
        press(page, "Zoom in")
        until(page, lambda: drawn(page, "Gradient norm") != whole)
    assert whole[0]["y"][whole[0]["x"].index(spike)] == 5
    page.mouse.dblclick(*pixel(page, "Gradient norm", spike, 3))
    until(page, lambda: drawn(page, "Loss")[0] == mean)
    page.mouse.move(*pixel(page, "Loss", steps * 0.5, 3))
    page.mouse.down()
    page.mouse.move(*pixel(page, "Loss", steps * 0.55, 3), steps=3)
    page.mouse.up()
    until(page, lambda: 0.49 * steps < drawn(page, "Learning rate")[0]["x"][0] < 0.51 * steps)
    page.close()

    phone = visit(f"jobs/{job}", **PHONE)
    phone.touchscreen.tap(*pixel(phone, "Gradient norm", spike, 3.5))
    button(phone, "Read its text").tap()
    reads_the_spike(phone)

    phone.get_by_label("Step", exact=True).fill("1")
    tab_to(phone, button(phone, "Largest spike"))
    for _ in range(2):
        phone.keyboard.press("Enter")
    reads_the_spike(phone)


def test_a_click_on_a_chart_that_is_not_drawn_yet_or_has_gone_does_nothing(api, service, text, browser, visit):
    page = visit(f"jobs/{long_run(api, service, text, 100, {})}")
    plotly = hold(page, "**/plotly.min.js")
    page.reload(wait_until="commit")
    section(page, "Loss").locator(".plot").click()
    plotly().continue_()

    page.mouse.move(*pixel(page, "Loss", 50, 2))
    page.mouse.down()
    page.evaluate("location.hash = '#/team'")
    expect(page.locator("h1")).to_have_text("Team")
    page.mouse.up()
    page.evaluate(TWO_FRAMES)
    assert browser.faults == []


def test_a_tooltip_goes_when_the_pointer_leaves_its_chart(api, service, text, visit):
    page = visit(f"jobs/{long_run(api, service, text, 100, {})}")
    loss_with_checkpoints(page, mark="checkpoint")
    tooltips = chart(page, "Gradient norm").locator(".hovertext")
    for step in (20, 50, 80):  # a redraw can clear one by chance
        x, y = pixel(page, "Gradient norm", step, 1)
        page.mouse.move(x, y)
        expect(tooltips).to_contain_text([f"step {step}"])
        page.mouse.move(0, y)
        assert tooltips.count() == 0


def test_phases_sources_tasks_loss_masks_pins_and_previews(api, service, text, visit, tmp_path):
    job = tuned(api, service, text, tmp_path)
    page = visit(f"jobs/{job}")
    expect(chart(page, "Loss").locator(".annotation-text")).to_have_text(["phase first", "phase anneal"])
    marks = loss_with_checkpoints(page)[2:]
    assert {mark["name"]: mark["x"] for mark in marks} == {"milestone": [6, 10], "checkpoint": [8]}
    records = api.get(f"/jobs/{job}/history").json()["validations"]
    by_source = {line["name"]: line["y"][-1] for line in drawn(page, "Validation loss by source")}
    assert by_source == records[-1]["val_loss_by_source"]
    assert drawn(page, "Bits per byte")[0]["y"] == [record["val_bits_per_byte"] for record in records]
    assert drawn(page, "Task accuracy")[0]["name"] == "quiz"

    page.get_by_label("Step", exact=True).fill("3")
    page.keyboard.press("Enter")
    expect(page.locator("dialog pre mark").first).to_have_text(re.compile(r"^\d+"))
    page.keyboard.press("Escape")
    button(page, "Pin").first.click()
    expect(section(page, "Checkpoints")).to_contain_text("pinned, the end of the run")

    press(page, "Branch")
    expect(page.get_by_role("heading", name="After step 8")).to_be_visible()  # nothing would follow the last
    overrides = "--set 'name=12:30, try #2' --set 'train.max_steps=020'\noptimizer:\n  lr: 5e-2\n  warmup_steps: 4"
    overrides += "\noptimizer.warmup_from_step=8"
    preview = hold(page, "**/preview")
    page.get_by_label("Overrides").fill(overrides)
    assert button(page, "Start the branch").is_disabled()
    preview().continue_()
    expect(page.get_by_role("region", name="Changed keys")).to_contain_text("train.max_steps1020")
    expect(page.get_by_role("region", name="Phases")).to_contain_text(" to 0.05 to ")
    press(page, "Start the branch")
    expect(page.locator("h1")).to_have_text(["12:30, try #2"])


def test_a_sweep_is_ranked_and_a_comparison_outlives_a_deleted_job(api, service, text, visit):
    sweep = swept(api, service, text, [1e-4, 1e-2, 1e-3])
    page = visit(f"sweeps/{sweep['id']}")
    expect(page.locator("tbody a")).to_have_text(["0.01", "0.001", "0.0001"])
    assert [line["name"] for line in drawn(page, "Loss")] == [
        f"rates, optimizer.lr={lr}" for lr in (0.01, 0.001, 0.0001)
    ]
    jobs = list(sweep["points"])
    page.evaluate("jobs => location.hash = `#/compare/${jobs}`", jobs)
    expect(page.get_by_role("region", name="Differences")).to_contain_text("optimizer.lr0.00010.010.001")
    api.delete(f"/jobs/{jobs[0]}")
    expect(page.get_by_text(f"{jobs[0]} has been deleted")).to_be_visible()
    until(page, lambda: len(drawn(page, "Loss")) == 2)


def test_a_parent_and_its_shorter_branch_are_drawn_in_the_same_buckets(api, service, text, visit):
    jobs = [long_run(api, service, text, steps, {}) for steps in (1150, 733)]  # whose noise has one seed
    page = visit(f"compare/{','.join(jobs)}")
    longer, shorter = until(page, lambda: [line for line in drawn(page, "Loss") if line["name"]])
    assert (longer["x"][1:183], longer["y"][1:183]) == (shorter["x"][1:183], shorter["y"][1:183])
    assert len(shorter["x"]) == 184
