"""A sweep and `compare` set losses side by side only where they measure the same thing."""

import json

import pytest

from tests.service.helpers import catch_up
from tests.support import column, document, run_job, tiercel_here
from tiercel.runs.ranking import DIFFERENT_SETS, Ranking, Validation, rank


def validations(losses, val_set="a"):
    return [Validation(tokens, loss, val_set) for tokens, loss in losses.items()]


def test_a_rank_is_at_the_last_tokens_that_all_have_reached():
    runs = {"ahead": validations({1000: 3.0, 2000: 1.0}), "behind": validations({995: 2.0}), "queued": []}
    assert rank(runs, set()) == Ranking(995, {"behind": 2.0, "ahead": 3.0})
    assert rank(runs, {"behind"}) == Ranking(2000, {"ahead": 1.0})
    assert rank(runs | {"broken": validations({1000: None})}, set()).val_loss == {"behind": 2.0, "ahead": 3.0}
    assert rank(runs | {"other": validations({1000: 0.1}, "b")}, set()) == DIFFERENT_SETS
    assert "same number of tokens" in rank(runs | {"other": validations({1500: 0.1})}, set())


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "easy.txt").write_text("abc " * 2000)
    (tmp_path / "rich.txt").write_text("".join(f"{n} times 3 is {3 * n}.\n" for n in range(100, 500)))
    return [str(tmp_path / name) for name in ("easy.txt", "rich.txt")]


@pytest.mark.slow
@pytest.mark.parametrize("shares_a_set", [False, True])
def test_a_sweep_over_sources_is_ranked_on_one_set_or_not_at_all(api, service, text, tmp_path, sources, shares_a_set):
    keys = ("optimizer.lr=1e-2", *("data.validation_fraction=null", f"data.validation={text}") * shares_a_set)
    grid = {"data.sources": [[each] for each in sources]}
    made = api.post("/sweeps", json={"spec": document("text", *keys), "grid": grid}).json()
    assert made["ranking"] is None
    easy, rich = jobs = column(made["jobs"], "id")
    runs = [service.settings.home / "runs" / job for job in jobs]
    for job, run, each in zip(jobs, runs, sources, strict=True):
        run_job(run, each, *keys)
        catch_up(service, job)
    shown = api.get(f"/sweeps/{made['id']}").json()
    compared = json.loads(tiercel_here("compare", *runs, "--plot", tmp_path / "plot.html", "--json").stdout)
    assert (compared["loss"], "different data" in compared["not_compared"]["loss"]) == ([], True)
    if shares_a_set:
        assert (column(shown["jobs"], "id"), list(shown["ranking"]["val_loss"])) == ([rich, easy],) * 2
        assert compared["val_loss"][-1] == {
            "tokens": 88 * 32,
            "values": [shown["ranking"]["val_loss"][j] for j in jobs],
        }
    else:
        assert shown["jobs"][0]["val_loss"] < shown["jobs"][1]["val_loss"]  # which would put the worse model first
        assert (shown["ranking"], shown["why_unranked"]) == (None, DIFFERENT_SETS)
        assert (compared["val_loss"], compared["not_compared"]["val_loss"]) == ([], DIFFERENT_SETS)


@pytest.mark.slow
def test_compare_sees_other_data_under_the_same_path(tmp_path):
    for run, word in (("a", "one "), ("b", "two ")):
        (tmp_path / "text.txt").write_text(word * 999)
        run_job(tmp_path / run, tmp_path / "text.txt", "train.max_steps=1")
    shown = tiercel_here("compare", tmp_path / "a", tmp_path / "b", "--plot", tmp_path / "plot.html").stdout
    assert [line.split()[:2] for line in shown.splitlines()[1:-1]] == [
        ["data", "fingerprints"],
        ["no", "loss:"],
        ["no", "val_loss:"],
    ]


@pytest.mark.slow
def test_a_branch_is_not_ranked_by_its_parents_loss(api, service, text):
    parent = api.post("/jobs", json=document("text")).json()["id"]
    run_job(service.settings.home / "runs" / parent, text)
    made = api.post("/sweeps", json={"job": parent, "step": 8, "grid": {"optimizer.lr": [1e-5, 1e-2]}}).json()
    for job in made["jobs"]:
        catch_up(service, job["id"])
    shown = api.get(f"/sweeps/{made['id']}").json()
    assert (shown["jobs"][0]["val_loss"] > 0, shown["ranking"]) == (True, None)
