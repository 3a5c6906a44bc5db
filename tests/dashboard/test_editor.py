"""The editor marks errors by line, plans a spec, and keeps every draft."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import button, press, sign_in
from tests.service.helpers import as_user

pytestmark = [pytest.mark.slow, pytest.mark.integration]

SPEC = """\
name: 3e-4
labels: {run: 0123, 12:30: 1.10}
model: {num_layers: 3, hidden_size: 32, num_attention_heads: 2}
# batch: {seq_length: 1}
batch: {seq_length: 32}
data:
  sources:
    - path: text
    - path: text
train: {max_steps: 10}
"""


@pytest.fixture
def token(api):
    return as_user(api, "one", "user")[0]


@pytest.fixture
def page(visit, token):
    opened = visit("new", token["token"])
    expect(opened.locator("#who")).to_have_text("one (user)")
    return opened


@pytest.fixture
def box(page):
    return page.get_by_label("Spec")


def wait_until_checked(page):
    """Wait until the page shows the outcome for its present text, which can take more than one request."""
    expect(page.get_by_text("Checking…")).to_be_hidden()


def test_errors_are_marked_by_line(page, box):
    box.fill(SPEC.replace("32}", "0, x: 1}").replace("text\ntrain", "text\n      kind: 1\ntrain"))
    expect(page.locator(".gutter .wrong")).to_have_text(["5", "10"])
    expect(page.locator(".problems p")).to_have_count(3)
    box.fill(SPEC + "name: again\n")
    expect(page.locator(".gutter .wrong")).to_have_text(["11"])
    box.fill(SPEC.replace("path: text\ntrain", "path: texts\ntrain"))
    expect(page.locator(".gutter .wrong")).to_have_text(["9"])


def test_every_example_is_planned_and_lacks_only_its_data(page):
    examples = page.get_by_label("Examples")
    names = examples.locator("option").all_inner_texts()[1:]
    assert names
    for name in names:
        examples.select_option(name)
        wait_until_checked(page)
        expect(page.get_by_role("region", name="Data")).to_contain_text("corpusnot there yet")
        expect(page.locator(".problems p")).to_have_text([re.compile(r"data\.sources.*corpus")])
        expect(button(page, "Submit")).to_be_disabled()
    page.get_by_label("Plan for").select_option("h100")
    page.get_by_label("Price").fill("2")
    expect(page.get_by_role("region", name="Layouts")).to_contain_text("costs")


def test_drafts_that_examples_have_replaced_come_back(page, box):
    examples = page.get_by_label("Examples")
    box.fill(SPEC)
    for index in (1, 2, 3):
        examples.select_option(index=index)
    press(page, "Back to my draft")
    expect(box).to_have_value(SPEC)
    examples.select_option(index=1)
    box.fill("name: second")
    examples.select_option(index=2)
    page.get_by_label("Earlier drafts").select_option(index=2)
    expect(box).to_have_value(SPEC)
    press(page, "Back to my draft")
    expect(box).to_have_value("name: second")


def test_a_submission_whose_answer_is_lost_makes_one_job(api, page, box):
    box.fill(SPEC)
    page.route("**/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Submit")
    expect(page.locator(".problems")).to_contain_text("The request failed: the service cannot be reached")
    expect(page.locator(".problems .bad")).to_have_count(0)
    press(page, "Try again")
    expect(page.locator("h1")).to_have_text("3e-4")
    (job,) = api.get("/jobs").json()["jobs"]
    assert job["spec"]["labels"] == {"run": "0123", "12:30": "1.10"}


def test_a_draft_survives_a_revoked_token_and_is_hidden_from_the_next_user(api, service, token, page, box):
    wait_until_checked(page)  # or a request for the first plan could sign the user out before they type
    api.delete(f"/tokens/{token['id']}")
    box.fill(SPEC + "# private")
    expect(page.get_by_text("Your token is no longer valid.")).to_be_visible()
    sign_in(page, service.token)
    expect(box).to_have_value(re.compile("^name: tiny"))
    expect(button(page, "Back to my draft")).to_be_hidden()
    page.evaluate("sessionStorage.removeItem('token')")
    page.reload()
    sign_in(page, as_user(api, "one", "user")[0]["token"])
    expect(box).to_have_value(SPEC + "# private")
