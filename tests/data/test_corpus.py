import json
import math
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.data.editions import stored_spec
from tests.support import corpus_of, document, held_out_of
from tiercel import JobSpec, MegatronDataSampler
from tiercel.errors import SpecError

PLAIN = ("batch={seq_length: 4, micro_batch_size: 1, global_batch_size: 1}", "train.val_samples=null")
NO_VALIDATION = ("data.validation_fraction=0", "train.val_every=0")


def corpus(source, *overrides):
    return corpus_of(JobSpec(**document(source, *PLAIN, *overrides)))[1]


def inputs(samples):
    return [bytes(token % 256 for token in sample["input_ids"]) for sample in samples]


@pytest.fixture
def two_documents(tmp_path):
    for name, content in {"a.txt": "abcde", "b.txt": "", "c.txt": "fghijk", ".hidden": "x"}.items():
        (tmp_path / name).write_text(content)
    return tmp_path


def test_samples_overlap_by_one_token_and_positions_restart_at_documents(two_documents):
    train = corpus(two_documents, "data.shuffle=false", *NO_VALIDATION).train
    assert {key: value.tolist() for key, value in train[1].items()} == {
        "input_ids": [ord("e"), 256, ord("f"), ord("g")],
        "labels": [256, ord("f"), ord("g"), ord("h")],
        "position_ids": [0, 1, 0, 1],
    }
    assert train[2]["position_ids"].tolist() == [0, 1, 2, 3]
    assert inputs(train)[:4] == [b"abcd", b"e\0fg", b"hijk", b"abcd"]


def test_resets_and_the_end_of_document_token_are_settings(two_documents):
    overrides = ("data.shuffle=false", "data.reset_at_documents=false", "data.eod_token_id=300")
    sample = corpus(two_documents, *overrides, *NO_VALIDATION).train[1]
    assert (sample["position_ids"].tolist(), sample["input_ids"][1]) == ([0, 1, 2, 3], 300)


@pytest.fixture
def numbers(tmp_path):
    """Two sources of 100 and 50 samples, all different."""
    for name, count in (("a", 100), ("b", 50)):
        (tmp_path / name).write_text("".join(f"{name}{n:03}" for n in range(count)))
    return tmp_path


def test_the_end_of_a_lone_document_is_held_out_and_training_never_sees_it(numbers):
    keys = (f"data.sources=[{numbers}/a, {numbers}/b]", "data.validation_fraction=0.1")
    held_out = [b"a%03d" % n for n in range(90, 100)] + [b"b%03d" % n for n in range(45, 50)]
    assert sorted(inputs(held_out_of(JobSpec(**document(numbers, *PLAIN, *keys))))) == held_out
    trained = [b"a%03d" % n for n in range(90)] + [b"b%03d" % n for n in range(45)]
    assert sorted(inputs(corpus(numbers, *keys, "train.max_steps=135").train)) == trained


@pytest.mark.parametrize(("edition", "held_out"), [(3, range(9, 100, 10)), (2, range(90, 100))])
def test_of_many_documents_a_spread_share_is_held_out_but_for_an_earlier_editions_run(tmp_path, edition, held_out):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"{n:03}"}) + "\n" for n in range(101)))
    keys, samples = (*PLAIN, "data.validation_fraction=0.1"), [b"%03d\0" % n for n in range(100)]
    spec = stored_spec(edition, tmp_path, *keys)
    assert sorted(inputs(held_out_of(spec))) == [samples[n] for n in held_out]
    in_order = stored_spec(edition, tmp_path, *keys, "train.max_steps=90", "data.shuffle=false")
    trained = inputs(corpus_of(in_order)[1].train)
    assert trained == [sample for n, sample in enumerate(samples) if n not in held_out]


def test_weights_and_separate_validation(numbers):
    weighted = f"data.sources=[{{path: {numbers}/a, weight: 1}}, {{path: {numbers}/b, weight: 4}}]"
    separate = ("data.validation_fraction=null", f"data.validation={numbers}/b", "train.val_samples=3")
    assert (
        sum(each.startswith(b"b") for each in inputs(corpus(numbers, weighted, *separate, "train.max_steps=100").train))
        == 80
    )
    spec = JobSpec(**document(numbers / "a", *PLAIN, *separate))
    assert inputs(held_out_of(spec)) == [b"b008", b"b025", b"b041"]
    spec = stored_spec(2, numbers / "a", *PLAIN, *separate)
    assert inputs(held_out_of(spec)) == [b"b000", b"b001", b"b002"]


def test_the_order_follows_the_seed_and_not_the_length_of_the_run(numbers):
    short = inputs(corpus(numbers / "a").train)
    assert inputs(corpus(numbers / "a", "train.max_steps=500").train)[:10] == short
    assert inputs(corpus(numbers / "a", "seed=1").train) != short


def test_single_refuses_a_source_that_would_wrap(numbers):
    single = ("batch.dataloader_type=single", *NO_VALIDATION)
    assert len(corpus(numbers / "b", *single, "train.max_steps=50").train) == 50
    with pytest.raises(SpecError, match=r"takes 51 samples from .*/b, which has 50"):
        corpus(numbers / "b", *single, "train.max_steps=51")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6)), max_size=4))
def test_skipped_samples_are_passed_over_and_the_rest_keep_their_order(text, ranges):
    skips = [[first, first + count] for first, count in ranges]
    whole = inputs(corpus(text / "table-09.txt", "train.max_steps=60").train)
    kept = [sample for at, sample in enumerate(whole) if not any(first <= at < stop for first, stop in skips)]
    assert inputs(corpus(text / "table-09.txt", "train.max_steps=30", f"data.skip_samples={skips}").train) == kept[:30]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """Sources of 1 to 20 samples, whose tokens tell their source and number."""
    folder = tmp_path_factory.mktemp("sized")
    for name in "abc":
        for size in range(1, 21):
            (folder / f"{name}{size}").write_text("".join(f"{name}{n:03}" for n in range(size)))
    return folder


def consumed(both, micro, ramp, ranks, first):
    """What that many ranks really train on from sample `first`, in the order of the micro-batches."""
    shares = []
    for rank in range(ranks):
        sampler = MegatronDataSampler(4, micro, ramp[0] + 2 * ramp[1], ramp, init_consumed_samples=first)
        sampler._rank, sampler._ranks = rank, ranks
        loader = sampler.transform_dataloader(DataLoader(both.train))
        shares.append(iter(loader))
    seen = []
    for step in loader.batch_sampler.steps():
        rounds = [list(islice(share, step.rounds(ranks))) for share in shares]
        for index in range(step.micro_batches):
            seen += [bytes(row.tolist()) for row in rounds[index % ranks][index // ranks]["input_ids"]]
    return seen


@given(
    sources=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 5)), min_size=1, max_size=3),
    micro=st.integers(1, 3),
    ramp=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 40)),
    ranks=st.integers(1, 5),
    resume_step=st.integers(0, 5),
    seed=st.integers(0, 99),
)
def test_any_blend_ramp_worker_count_and_resume_point(sized, sources, micro, ramp, ranks, resume_step, seed):
    listed = [
        {"path": f"{sized}/{name}{size}", "weight": weight}
        for name, (size, weight) in zip("abc", sources, strict=False)
    ]
    ramp = [ramp[0] * micro, ramp[1] * micro, ramp[2]]
    batch = {
        "seq_length": 4,
        "micro_batch_size": micro,
        "global_batch_size": ramp[0] + 2 * ramp[1],
        "rampup_batch_size": ramp,
    }
    keys = (f"data.sources={json.dumps(listed)}", f"batch={json.dumps(batch)}", f"seed={seed}", *NO_VALIDATION)
    short, long = (corpus(sized, *keys, f"train.max_steps={steps}") for steps in (6, 12))
    seen = consumed(long, micro, ramp, ranks, 0)
    assert seen[: len(short.train)] == consumed(short, micro, ramp, 1, 0)
    first = long.train.spec.batch.batch_schedule().samples_after(resume_step)
    assert consumed(long, micro, ramp, ranks % 5 + 1, first) == seen[first:]

    for name, (size, weight) in zip("abc", sources, strict=False):
        own = [sample for sample in seen if sample.startswith(name.encode())]
        assert abs(len(own) - len(seen) * weight / sum(w for _, w in sources)) <= math.ceil(math.log2(len(sources)))
        assert all(max(Counter(own[at : at + size]).values()) == 1 for at in range(0, len(own), size))


@pytest.mark.parametrize(
    ("content", "message"), [("", "name a source that has some"), ("abcde", "after validation takes its share")]
)
def test_too_little_text_is_explained(tmp_path, content, message):
    (tmp_path / "bad.txt").write_text(content)
    with pytest.raises(SpecError, match=rf"data.sources\[0\]: .*bad.txt.*{message}"):
        corpus(tmp_path / "bad.txt")
