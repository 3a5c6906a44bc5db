"""The learning rate of a run whose length changes."""

import json

import pytest

from tests.support import column, document, results, run_job
from tiercel.errors import SpecError
from tiercel.runs.folder import RunFolder
from tiercel.spec.history import join
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides

SCHEDULES = {
    "cosine": "{lr: 1.0, warmup_steps: 5}",
    "linear in tokens": "{lr: 1.0, decay: linear, warmup_tokens: 640, min_lr: 0.01}",
    "wsd": "{lr: 1.0, decay: wsd, wsd_decay_steps: 60, lr_batch_scaling: sqrt}",
}


def spec_of(schedule, *keys):
    return JobSpec.parse(document("x", f"optimizer={SCHEDULES[schedule]}", "train.max_steps=100", *keys))


def branch(spec, step, overrides):
    return join(spec, JobSpec.parse(with_overrides(spec.model_dump(mode="json"), overrides, step)), step)


def rates(spec):
    return [spec.phase_schedule.learning_rate(step) for step in range(1, spec.total_steps + 1)]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("step", "length"), [(100, 300), (100, 101), (80, 300), (50, 60)])
def test_the_learning_rate_continues_from_where_it_was_down_to_its_floor(schedule, step, length):
    if (schedule, length) == ("wsd", 60):
        length = 62  # so that the decay fits
    spec = spec_of(schedule)
    changed = branch(spec, step, {"train.max_steps": length})
    before, after = rates(spec)[:step], rates(changed)
    assert after[:step] == before
    assert before[-1] >= after[step] > 0.85 * before[-1]
    assert after[step:] == sorted(after[step:], reverse=True)
    assert after[-1] == pytest.approx(rates(spec)[-1])
    assert rates(join(spec, spec_of(schedule, f"train.max_steps={length}"), step)) == after  # as `train --amend` has it
    assert join(changed, changed, length - 1) is changed


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ({"optimizer.lr": 0.5, "optimizer.decay": "constant"}, 0.5),
        ({"optimizer.warmup_from_step": 100, "optimizer.warmup_steps": 10}, 0.1),
        ({"optimizer.decay_from": [100, 0.3], "optimizer.min_lr": 0.3}, 0.3),
    ],
)
def test_a_change_that_sets_a_learning_rate_or_a_warm_up_gets_it(overrides, rate):
    longer = branch(spec_of("cosine"), 100, {"train.max_steps": 200})
    assert rates(branch(spec_of("cosine"), 100, {"train.max_steps": 200, **overrides}))[100] == pytest.approx(rate)
    assert rates(branch(longer, 150, {"optimizer.lr": 2.0, "optimizer.decay": "constant"}))[150] == 2


def test_a_run_before_its_decay_simply_stays_at_its_peak_for_longer():
    assert rates(branch(spec_of("wsd"), 40, {"train.max_steps": 300})) == rates(spec_of("wsd", "train.max_steps=300"))


def test_more_steps_at_a_learning_rate_of_zero_are_refused():
    with pytest.raises(SpecError, match=r"optimizer\.lr: the learning rate has decayed to 0"):
        branch(spec_of("cosine", "optimizer.min_lr=0"), 100, {"train.max_steps": 200})


@pytest.mark.slow
def test_the_same_command_resumes_a_lengthened_run_and_its_stored_spec_repeats_it(tmp_path, text):
    run_job(run := tmp_path / "run", text, "train.max_steps=6")
    run_job(run, text, "train.max_steps=12", amend=True, stop_at=8)
    run_job(run, text, "train.max_steps=12", amend=True, stop_at=10)
    records = run_job(run, text, "train.max_steps=12")
    assert column(records[5:], "lr") == pytest.approx([3e-4] * 7)
    stored = RunFolder(run).read_manifest().spec.model_dump_json(include={"optimizer", "phases"})
    keys = [f"{key}={json.dumps(value)}" for key, value in json.loads(stored).items()]
    assert results(run_job(tmp_path / "again", text, "train.max_steps=12", *keys))[-1] == results(records)[-1]
