"""Where a step's time goes, and the detector of stragglers."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import run_job
from tiercel.training import timing
from tiercel.training.timing import StepTimer, StragglerDetector


def watch(times, stages=1, step_s=1.0):
    """Give each step's slowest worker, and the steps at which stragglers are reported, with their ranks."""
    detector = StragglerDetector([f"node-{rank // 2}" for rank in range(times.shape[1])], stages)
    seen = [detector.observe(each, step * step_s) for step, each in enumerate(times)]
    reports = {step: [each.rank for each in found] for step, (_, found) in enumerate(seen, 1) if found}
    return [slowest for slowest, _ in seen], reports


def noisy(steps, workers):
    return np.random.default_rng(0).lognormal(0, 0.05, (steps, workers))


@pytest.mark.parametrize(
    ("work", "stages"), [([1, 1], 1), ([1] * 64, 1), ([1, 1, 2, 2], 2), ([1, 2], 2)], ids=["2", "64", "PP2 DP2", "PP2"]
)
def test_a_worker_that_is_slowed_by_30_percent_is_reported_once_and_within_20_steps(work, stages):
    times = noisy(300, len(work)) * work
    times[100:, 1] *= 1.3
    slowest, reports = watch(times, stages)
    ((step, ranks),) = reports.items()
    assert (100 < step <= 120, ranks) == (True, [1])
    assert slowest[-1] == (1, "node-0", pytest.approx(1.3, abs=0.08))


def test_start_up_a_hiccup_and_a_moment_of_quick_steps_name_nobody():
    times = noisy(200, 4)
    times[:2, 0] *= 50
    times[50, 2] *= 50
    assert watch(times)[1] == {}
    times[100:180, 3] *= 2
    assert (watch(times, step_s=0.01)[1], [*watch(times)[1].values()]) == ({}, [[3]])


def test_a_straggler_that_comes_back_after_an_hour_is_reported_again():
    times = noisy(1000, 2)
    for start in (100, 200, 900):
        times[start : start + 50, 0] *= 2
    assert [step // 100 for step in watch(times, step_s=10)[1]] == [1, 9]


def test_throughput_counts_the_wait_for_data_but_no_validation_or_save(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    timer = StepTimer(torch.device("cpu"), times_a_matmul=False)
    for _ in range(2):
        clock.now += 1
        timer.end_loading()
        with timer.timing("validation"):  # a diagnostic forward pass
            clock.now += 10
        with timer.stepping():
            clock.now += 2
        timer.take()
        assert timer.training_seconds() == 3
        for part in ("validation", "saving"):
            with timer.timing(part):
                clock.now += 100
        timer.begin_loading()


@pytest.mark.slow
def test_a_steps_parts_add_up_to_the_time_between_two_steps(tmp_path, text):
    records = run_job(
        tmp_path,
        text,
        "workers.count=2",
        "train.checkpoint_every=4",
        "train.val_every=6",
        "batch.rampup_batch_size=null",
    )
    with_part = {part: [r["step"] for r in records if r["step_seconds"][part]] for part in ("saving", "validation")}
    assert with_part == {"saving": [5, 9], "validation": [7]}
    assert all(record["step_seconds"]["communication"] > 0 < record["step_seconds"]["compute"] for record in records)
    shares = [sum(now["step_seconds"].values()) / (now["time"] - before["time"]) for before, now in pairwise(records)]
    assert 0.5 < np.median(shares) < 1.5
