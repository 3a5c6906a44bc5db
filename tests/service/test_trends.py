"""Trends against a plain pass over the records."""

import random
from statistics import fmean

import pytest

from tests.service.helpers import record_steps, submit
from tests.support import column, record
from tiercel.runs.trends import Spread, Trend
from tiercel_service.db.metric_buckets import forget_buckets, summarize_old_curves
from tiercel_service.db.queries import get_job


def test_every_bucket_has_its_true_mean_and_extremes_through_a_rewind_and_an_upgrade(api, service):
    job, chance = submit(api).json()["id"], random.Random(0)
    record_steps(service, job, losses := {step: chance.random() for step in range(1, 1400)})
    record(service.settings.run_dir(job), ("rewind", {"attempt": 2, "step": 1003, "from_step": 1399}))
    record_steps(service, job, later := {step: 1 + chance.random() for step in range(1004, 2222)} | {1500: None}, 2)
    losses |= later

    def check():
        for first, last, points in ((1, 9999, 3), (1, 2221, 100), (990, 1700, 50), (1499, 1501, 9), (2100, 2300, 4)):
            query = {"from_step": first, "to_step": last, "points": points}
            trends = [Trend(*each) for each in api.get(f"/jobs/{job}/trends", params=query).json()["stretches"]]
            assert trends[0].from_step <= first <= min(last, 2221) <= trends[-1].to_step
            assert points / 4 < len(trends) <= points + 1
            assert [trend.from_step for trend in trends[1:]] == [trend.to_step + 1 for trend in trends[:-1]]
            for begin, end, _, metrics in trends:
                assert ("not_finite" in metrics) == (begin <= 1500 <= end)
                if own := {step: losses[step] for step in range(begin, end + 1) if step != 1500}:
                    low, high = min(own, key=own.get), max(own, key=own.get)
                    plain = (len(own), pytest.approx(fmean(own), abs=0.2), pytest.approx(fmean(own.values())))
                    assert Spread(*metrics["loss"]) == (*plain, own[low], low, own[high], high)

    check()
    with service.database.writing() as session:
        forget_buckets(session, get_job(session, job), 0)
    check()
    summarize_old_curves(service.database)
    with service.database.reading() as session:
        assert get_job(session, job).summarized == 2208
    check()


def test_metrics_between_two_steps(api, service):
    job = submit(api).json()["id"]
    record_steps(service, job, dict.fromkeys(range(1, 2001), 1))

    def steps(**query):
        return column(api.get(f"/jobs/{job}/metrics", params=query).json()["metrics"], "step")

    assert (steps(from_step=7, to_step=9), steps(from_step=7, after=8, limit=2)) == ([7, 8, 9], [9, 10])
    assert steps() == list(range(1, 1001))
    assert api.get(f"/jobs/{job}/metrics?from_step=5&to_step=4").status_code == 422


def test_max_points_is_refused(api):
    response = api.get(f"/jobs/{submit(api).json()['id']}/metrics?max_points=3")
    assert (response.status_code, column(response.json()["detail"], "loc")) == (422, [["query", "max_points"]])
