"""The samples of random courses, against a plain replay."""

import json
import math
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.editions import stored_spec
from tests.support import corpus_of, document, tiercel_here
from tiercel.data.corpus import Corpus
from tiercel.data.preparation import prepare_data
from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import SpecError
from tiercel.spec.history import differences, join
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides

NAMES = ("a", "b", "c", "d")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for number, name in enumerate(NAMES):
        (folder / name).write_text(name * (90 + 70 * number))
    (folder / "copy of a").write_text((folder / "a").read_text())
    return folder


@st.composite
def overlays(draw, folder):
    keys = {}
    if draw(st.booleans()):
        names = draw(st.lists(st.sampled_from(NAMES), min_size=1, unique=True))
        names = [draw(st.sampled_from(["a", "copy of a"])) if name == "a" else name for name in names]
        weight = st.integers(1, 5) if draw(st.booleans()) else st.none()
        keys["data"] = {"sources": [{"path": str(folder / name), "weight": draw(weight)} for name in names]}
    if draw(st.booleans()):
        size = draw(st.integers(1, 6))
        ramp = draw(st.none() | st.tuples(st.just(1), st.just(1), st.integers(0, 60)))
        keys["batch"] = {
            "seq_length": draw(st.sampled_from([4, 8])),
            "global_batch_size": size,
            "rampup_batch_size": ramp,
        }
    if draw(st.booleans()):
        warmup = draw(st.sampled_from([{}, {"warmup_steps": 3}, {"warmup_tokens": 40}]))
        keys["optimizer"] = {"lr": draw(st.sampled_from([1.0, 2.0])), **warmup}
    return keys


@st.composite
def specs(draw, folder):
    raw = document(
        folder / "b", "batch={seq_length: 4, micro_batch_size: 1, global_batch_size: 5, rampup_batch_size: [1, 2, 9]}"
    )
    ends = sorted(draw(st.sets(st.integers(1, 29), max_size=4)))
    raw["phases"] = [{"until_step": end, **draw(overlays(folder))} for end in [*ends, None]]
    raw["data"]["skip_samples"] = draw(st.lists(st.integers(0, 90).map(lambda at: (at, at + 1 + at % 4)), max_size=3))
    raw["optimizer"] |= draw(
        st.sampled_from([{}, {"warmup_steps": 5}, {"warmup_tokens": 50, "lr_batch_scaling": "sqrt"}])
    )
    raw["train"]["max_steps"] = 30
    return corpus_of(JobSpec.parse(raw))[0]


def steps_of(spec):
    """For each step: its rate, its length, and each sample's text (one letter), epoch and number."""
    data, phase_schedule, found = prepare_data(spec, Tokenizer()), spec.phase_schedule, []
    for phase in phase_schedule.phases:
        train = Corpus(spec, data, phase.first_step).train
        for step in range(phase.first_step, phase.last_step + 1):
            samples = [
                (chr(train[at]["input_ids"][0]), *train.origin(at)[1:]) for at in phase_schedule.samples_of(step)
            ]
            found.append((phase_schedule.learning_rate(step), phase.spec.batch.seq_length, samples))
    return found


def assert_sound(spec, steps):
    phase_schedule, counted, tokens, epochs = spec.phase_schedule, 0, 0, defaultdict(list)
    for step, (_, length, samples) in enumerate(steps, 1):
        assert len(samples) == spec.at(step).batch.batch_schedule().size_at(counted)
        counted, tokens = counted + len(samples), tokens + len(samples) * length
        assert phase_schedule.after(step) == (step, counted, tokens)
        for letter, epoch, number in samples:
            epochs[letter, length, epoch].append(number)
    assert all(len(numbers) == len(set(numbers)) for numbers in epochs.values())
    skipped = len({at for first, end in spec.data.skip_samples for at in range(first, end)})
    for (letter, length, epoch), numbers in epochs.items():
        if (letter, length, epoch + 1) in epochs:  # then it was read through, but for the skips and the held-out end
            assert len(numbers) >= (90 + 70 * NAMES.index(letter)) * 0.95 // length - 2 - skipped
    for phase in phase_schedule.phases:
        own = Counter(letter for _, _, samples in steps[phase.start.step : phase.last_step] for letter, *_ in samples)
        if (sources := phase.spec.data.sources)[0].weight:
            for source in sources:
                exact = own.total() * source.weight / sum(each.weight for each in sources)
                assert abs(own[source.path[-1]] - exact) <= 2 * math.ceil(math.log2(len(sources))) + skipped


@settings(max_examples=40)
@given(st.data())
def test_no_sample_comes_twice_in_an_epoch_through_phases_ramps_skips_and_branches(folder, data):
    spec = data.draw(specs(folder))
    assert_sound(spec, steps := steps_of(spec))
    for _ in range(2):
        step, overrides = data.draw(st.integers(1, spec.total_steps - 1)), data.draw(overlays(folder))
        overrides["train"] = {"max_steps": spec.total_steps + data.draw(st.sampled_from([0, 7]))}
        wanted = JobSpec.parse(with_overrides(spec.model_dump(mode="json"), overrides, step))
        branch = JobSpec.parse(json.loads(join(spec, wanted, step).model_dump_json()))
        assert_sound(branch, own := steps_of(branch))
        assert own[:step] == steps[:step]
        if not overrides.keys() & {"data", "batch"}:
            assert [each[1:] for each in own[: len(steps)]] == [each[1:] for each in steps]
        later = data.draw(st.integers(step, branch.total_steps - 1))
        assert join(branch, branch, later) is branch
        assert differences(branch, join(branch, wanted, later), later) == []
        spec, steps = branch, own


def test_another_length_is_a_fresh_shuffle_that_spares_what_is_held_out(tmp_path):
    for letter in "abcde":
        (tmp_path / letter).write_text(letter * 60)
    phases = "phases=[{until_step: 3}, {until_step: 6, batch: {seq_length: 7}}, {}]"
    keys = ("batch={seq_length: 5, global_batch_size: 40}", "data.validation_fraction=0.11", phases)
    spec, first = corpus_of(JobSpec.parse(document(tmp_path, *keys)))
    second, third = (Corpus(spec, prepare_data(spec, Tokenizer()), step) for step in (4, 7))

    def tokens(part):
        return {at for index in range(part.size + part.has_rest) for each in part.ranges(index) for at in each}

    held_out = tokens(first.held_out()[0])
    assert (len(held_out), tokens(second.held_out()[0])) == (35, held_out)
    assert tokens(first.train.parts[0]) == tokens(second.train.parts[0]) == set(range(300)) - held_out
    assert (second.train.origin(120).epoch, third.train.origin(240)) == (0, first.train.origin(120))


def test_a_run_of_the_second_edition_keeps_its_border_at_another_length(folder):
    phases = "phases=[{until_step: 3}, {batch: {seq_length: 7}}]"
    keys = ("batch={seq_length: 5, global_batch_size: 40}", "data.validation_fraction=0.11", phases)
    spec, first = corpus_of(stored_spec(2, folder / "d", *keys))
    second = Corpus(spec, prepare_data(spec, Tokenizer()), 4)
    assert (first.held_out()[0].ranges(0), second.train.parts[0].size * 7) == ([range(265, 270)], 259)
    assert second.held_out()[0].ranges(0) == [range(266, 273)]


def test_a_source_is_known_by_its_tokens_in_whatever_files(tmp_path, text):
    tiercel_here("data", "prepare", text, "--output", tmp_path / "pair")
    plain, whole = corpus_of(JobSpec.parse(document(text)))
    phases = f"phases=[{{until_step: 4}}, {{data: {{sources: [{tmp_path}/pair]}}}}]"
    spec, _ = corpus_of(JobSpec.parse(document(text, phases)))
    later = Corpus(spec, prepare_data(spec, Tokenizer()), 5).train
    assert [later.origin(at) for at in range(16, plain.total_samples)] == list(map(whole.train.origin, range(16, 88)))


def test_one_pass_counts_through_the_phases(folder):
    keys = ("batch={seq_length: 4, global_batch_size: 4, dataloader_type: single}", "train.max_steps=6")
    with pytest.raises(SpecError, match=r"takes 24 samples from .*/a, which has 20"):
        corpus_of(JobSpec.parse(document(folder / "a", *keys, "phases=[{until_step: 3}, {optimizer: {lr: 1.0}}]")))
