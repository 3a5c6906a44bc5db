import pytest

from tests.support import document
from tiercel import JobSpec
from tiercel.data.corpus import Corpus
from tiercel.spec.errors import SpecError

PLAIN = ("batch={seq_length: 4, micro_batch_size: 1, global_batch_size: 1}", "train.val_samples=null")
NO_VALIDATION = ("data.validation_fraction=0", "train.val_every=0")


def corpus(source, *overrides):
    return Corpus(JobSpec(**document(source, *PLAIN, *overrides)))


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


def test_validation_is_the_end_of_each_source_and_training_never_sees_it(numbers):
    both = corpus(
        numbers, f"data.sources=[{numbers}/a, {numbers}/b]", "data.validation_fraction=0.1", "train.max_steps=135"
    )
    held_out = [b"a%03d" % n for n in range(90, 100)] + [b"b%03d" % n for n in range(45, 50)]
    assert sorted(inputs(both.validation)) == held_out
    assert sorted(inputs(both.train)) == [b"a%03d" % n for n in range(90)] + [b"b%03d" % n for n in range(45)]


def test_weights_and_separate_validation(numbers):
    weighted = f"data.sources=[{{path: {numbers}/a, weight: 1}}, {{path: {numbers}/b, weight: 4}}]"
    separate = ("data.validation_fraction=null", f"data.validation={numbers}/b", "train.val_samples=3")
    both = corpus(numbers, weighted, *separate, "train.max_steps=100")
    assert sum(sample.startswith(b"b") for sample in inputs(both.train)) == 80
    assert inputs(both.validation) == [b"b000", b"b001", b"b002"]


def test_the_order_follows_the_seed_and_not_the_length_of_the_run(numbers):
    short = inputs(corpus(numbers / "a").train)
    assert inputs(corpus(numbers / "a", "train.max_steps=500").train)[:10] == short
    assert inputs(corpus(numbers / "a", "seed=1").train) != short


def test_single_refuses_a_source_that_would_wrap(numbers):
    single = ("batch.dataloader_type=single", *NO_VALIDATION)
    assert len(corpus(numbers / "b", *single, "train.max_steps=50").train) == 50
    with pytest.raises(SpecError, match=r"takes 51 samples from .*/b, which has 50"):
        corpus(numbers / "b", *single, "train.max_steps=51")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_text_as_people_save_it_gives_the_same_tokens(tmp_path, encoding, newline):
    (tmp_path / "clean").write_text("naïve\ntext\n" * 9)
    (tmp_path / "saved").write_text("naïve\ntext\n" * 9, encoding=encoding, newline=newline)
    assert corpus(tmp_path / "saved").fingerprints() == corpus(tmp_path / "clean").fingerprints()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 tokens"),
        (b"abcde", "after validation takes its share"),
        (b"ok\n\xe9t\xe9", "line 2: not valid UTF-8"),
    ],
)
def test_unusable_text_is_explained(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(SpecError, match=rf"data.sources\[0\]: .*bad.txt.*{message}"):
        corpus(tmp_path / "bad.txt")
