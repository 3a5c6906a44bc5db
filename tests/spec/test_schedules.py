from fractions import Fraction
from importlib.metadata import version
from itertools import accumulate

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import RAMP_SAMPLES, RAMP_SIZES, document
from tiercel import JobSpec
from tiercel.spec.batch import BatchSpec
from tiercel.spec.optimizer import OptimizerSpec
from tiercel.spec.overrides import with_overrides


def schedule(final, **keys):
    return BatchSpec(seq_length=8, micro_batch_size=1, global_batch_size=final, **keys).batch_schedule()


def sizes_of(batches, steps):
    sizes = []
    for _ in range(steps):
        sizes.append(batches.size_at(sum(sizes)))
    return sizes


ramps = st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(0, 400), st.integers(0, 9))


def test_the_documented_ramp():
    batches = schedule(16, rampup_batch_size=(4, 4, 48))
    assert sizes_of(batches, 10) == RAMP_SIZES
    assert [batches.samples_after(step) for step in range(1, 11)] == RAMP_SAMPLES


@given(ramps)
def test_closed_forms_agree_with_the_rule_taken_step_by_step(ramp):
    start, increment, samples, rises = ramp
    final = start + rises * increment
    batches, consumed = schedule(final, rampup_batch_size=(start, increment, samples)), 0
    for step in range(80):
        size = min(final, start + increment * (consumed * rises // samples)) if samples else final
        assert (batches.size_at(consumed), batches.samples_after(step)) == (size, consumed)
        assert batches.steps_within(consumed) == batches.steps_within(consumed + size - 1) == step
        assert batches.starting_at(consumed).samples_after(5) == batches.samples_after(step + 5) - consumed
        consumed += size


@pytest.mark.skipif(version("megatron-core") != "0.16.1", reason="the newer megatron-core has no ramp")
@given(ramps)
def test_the_ramp_is_megatrons_apart_from_its_float_rounding(ramp):
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator

    start, increment, samples, rises = ramp
    assume(rises and samples)
    final = start + rises * increment
    ours = schedule(final, rampup_batch_size=(start, increment, samples))
    theirs = RampupBatchsizeNumMicroBatchesCalculator(final, 1, 1, False, 1, start, increment, samples)
    is_exact = Fraction(samples / rises) == Fraction(samples, rises)
    for consumed in range(samples + 20):
        theirs.update(consumed, consistency_check=False)
        if is_exact or consumed * rises % samples:  # away from the thresholds, rounding cannot matter
            assert ours.size_at(consumed) == theirs.current_global_batch_size


def test_a_stepwise_schedule():
    sizes = sizes_of(schedule(12, schedule=[[0, 2], [5, 4], [6, 6], [20, 12]]), 8)
    assert sizes == [2, 2, 2, 6, 6, 6, 12, 12]
    assert list(accumulate(sizes))[-1] == 48


@pytest.mark.parametrize(
    ("budget", "steps"), [("max_samples=55", 7), ("max_samples=56", 8), ("max_tokens=1792", 8), ("max_tokens=1791", 7)]
)
def test_a_budget_ends_at_the_last_whole_batch(budget, steps):
    spec = JobSpec.model_validate(document("x", "train.max_steps=null", f"train.{budget}"))
    assert (spec.total_steps, spec.total_samples) == (steps, RAMP_SAMPLES[steps - 1])


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"decay": "linear", "min_lr": 0, "warmup_steps": 2}, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"decay": "cosine", "min_lr": 0}, [0.9330127, 0.75, 0.5, 0.25, 0.0669873, 0]),
        ({"decay": "linear", "lr_decay_steps": 3}, [0.7, 0.4, 0.1, 0.1, 0.1, 0.1]),
        ({"decay": "wsd", "wsd_decay_steps": 2, "lr_decay_steps": 5}, [1, 1, 1, 0.55, 0.1, 0.1]),
        ({"decay": "constant", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 10}, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
)
def test_learning_rates(keys, rates):
    optimizer = OptimizerSpec(lr=1.0, **keys)
    assert [optimizer.learning_rate(step, 6) for step in range(1, 7)] == pytest.approx(rates)


def rates_of(*keys):
    spec = JobSpec.parse(document("x", "optimizer={lr: 1, min_lr: 0, decay: linear}", *keys))
    return list(map(spec.phase_schedule.learning_rate, range(1, spec.total_steps + 1)))


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("warmup_tokens=640", lambda n: min(n / 20, (88 - n) / 68)),
        ("lr_decay_tokens=1600 warmup_steps=2", lambda n: min(n / 8, max(0, (50 - n) / 42))),
        ("decay=wsd wsd_decay_tokens=1280", lambda n: min(1, (88 - n) / 40)),
        ("decay=wsd wsd_decay_steps=2 warmup_tokens=0", lambda n: min(1, (88 - n) / 32)),
    ],
)
def test_learning_rates_follow_the_tokens_through_a_ramp(keys, rate):
    """A sample has 32 tokens, and the job 88 samples."""
    assert rates_of(*(f"optimizer.{key}" for key in keys.split())) == pytest.approx(list(map(rate, RAMP_SAMPLES)))


def test_without_a_ramp_tokens_and_steps_agree():
    lengths, fixed = (
        {"warmup": 2, "lr_decay": 9, "wsd_decay": 4},
        ("batch.rampup_batch_size=null", "optimizer.decay=wsd"),
    )
    in_steps = rates_of(*fixed, *(f"optimizer.{name}_steps={steps}" for name, steps in lengths.items()))
    assert rates_of(*fixed, *(f"optimizer.{name}_tokens={512 * steps}" for name, steps in lengths.items())) == in_steps


def test_the_learning_rate_scales_with_the_root_of_the_batch():
    expected = [rate * (size / 16) ** 0.5 for rate, size in zip(rates_of(), RAMP_SIZES, strict=True)]
    assert rates_of("optimizer.lr_batch_scaling=sqrt") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("warmup_steps: 1, warmup_tokens: 5", "warmup_tokens: set this or warmup_steps"),
        ("wsd_decay_tokens: 5", "wsd_decay_tokens: has no effect"),
        ("decay: constant, lr_decay_tokens: 5", "lr_decay_tokens: has no effect"),
        ("warmup_steps: 2, lr_decay_tokens: 256", "lr_decay_tokens: ends at token 256, within the warm-up's 256"),
        ("decay: wsd, warmup_tokens: 817, wsd_decay_tokens: 2000", "do not fit before token 2816"),
    ],
)
def test_lengths_that_contradict_each_other_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        rates_of(f"optimizer={{{keys}}}")


def test_an_override_in_the_other_unit_replaces_a_length():
    stored = JobSpec.parse(document("x", "optimizer.warmup_steps=2")).model_dump()
    changed = JobSpec.parse(with_overrides(stored, {"optimizer.warmup_tokens": 99})).optimizer
    assert (changed.warmup_steps, changed.warmup_tokens) == (0, 99)
