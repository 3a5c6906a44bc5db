from fractions import Fraction
from itertools import accumulate

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import RAMP_SAMPLES, RAMP_SIZES, document
from tiercel import JobSpec
from tiercel.spec.batch import BatchSpec
from tiercel.spec.optimizer import OptimizerSpec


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
