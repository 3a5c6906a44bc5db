"""Megatron's .bin/.idx pairs, against megatron-core's own reader and writer."""

import os
import pickle
import shutil
from bisect import bisect_right
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from tests.support import column, corpus_of, document, run_job, shared_file, spec_file, tiercel
from tiercel.data import document_hashes, fingerprints, token_files
from tiercel.data.streams import TokenStream
from tiercel.data.token_files import TokenFile, TokenWriter, type_for
from tiercel.errors import InputError
from tiercel.resolving.validation import validate_spec
from tiercel.storage import locate

OPENWEBTEXT, AG_NEWS = "meg-gpt2-openwebtext_text_document", "ag_news_prompt_targets_document"


def build(prefix, *documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sequences in documents:
        builder.add_document([token for sequence in sequences for token in sequence], list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")
    return prefix.with_name(f"{prefix.name}.idx")


def documents_of(file):
    return [
        file.read(file.document_start(n), file.document_start(n + 1) if n + 1 < file.documents else file.size).tolist()
        for n in range(file.documents)
    ]


def samples(source, *overrides):
    keys = (
        "batch={seq_length: 4, micro_batch_size: 1, global_batch_size: 1}",
        "data.shuffle=false",
        "model.vocab_size=99",
    )
    return corpus_of(validate_spec(document(source, *keys, *overrides)))[1].train


@pytest.mark.parametrize("name", [OPENWEBTEXT, AG_NEWS])
def test_public_pairs_read_as_megatron_reads_them(name):
    index = shared_file(f"data/megatron/{name}.idx")
    theirs = IndexedDataset(str(index.with_suffix("")))
    assert documents_of(TokenFile.open(locate(index))) == [theirs[n].tolist() for n in range(len(theirs))]


@pytest.mark.slow
def test_a_public_pair_trains(tmp_path):
    losses = column(
        run_job(
            tmp_path, shared_file(f"data/megatron/{OPENWEBTEXT}.bin"), "model.vocab_size=5000", "train.max_steps=40"
        ),
        "loss",
    )
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("name", ["a.v1", "a.v1.bin", "a.v1.idx", ".", "*.bin"])
def test_a_pair_has_many_names_and_its_documents_come_from_the_index(tmp_path, name):
    build(tmp_path / "a.v1", [[1, 2], [3]], [[]], [[4, 5, 6, 7, 8, 9, 10, 11, 12, 13]], dtype=np.int32)
    first = samples(tmp_path / name)[0]
    assert (first["labels"].tolist(), first["position_ids"].tolist()) == ([2, 3, 4, 5], [0, 1, 2, 0])


def test_several_pairs_are_one_stream(tmp_path):
    build(tmp_path / "a", [[1, 2, 3]])
    build(tmp_path / "b")
    build(tmp_path / "c", [range(4, 20)])
    first = samples(tmp_path)[0]
    assert (first["labels"].tolist(), first["position_ids"].tolist()) == ([2, 3, 4, 5], [0, 1, 2, 0])


def test_large_ids_and_documents_longer_than_a_sequence_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_LONGEST_SEQUENCE", 4)
    with TokenWriter(tmp_path / "a.idx", type_for(256_000)) as writer:
        writer.write(np.arange(5), np.array([], np.int64))
        writer.write(np.array([5, 255_999, 7]), np.array([1, 3]))
        writer.finish()
    assert documents_of(TokenFile.open(locate(tmp_path / "a.idx"))) == [[0, 1, 2, 3, 4, 5], [255_999, 7]]
    theirs = IndexedDataset(str(tmp_path / "a"))
    assert (theirs.sequence_lengths.tolist(), theirs.document_indices.tolist()) == ([4, 2, 2], [0, 2, 3])


def test_offsets_beyond_32_bits_read_back(tmp_path):
    with TokenWriter(tmp_path / "a.idx", type_for(256_000)) as writer:
        writer._bin.seek(4 * 5_000_000_000)  # a hole stands for that many zeros
        writer._size = 5_000_000_000
        writer.write(np.array([1, 255_999, 3, 4, 5]), np.array([2, 5]))
        writer.finish()
    sample = TokenStream([TokenFile.open(locate(tmp_path / "a.idx"))], 256_000).sample(
        1_250_000_000, 4, resets=True, with_mask=False
    )
    assert (sample["input_ids"].tolist(), sample["position_ids"].tolist()) == ([1, 255_999, 3, 4], [0, 1, 0, 1])
    theirs = IndexedDataset(str(tmp_path / "a"))
    assert theirs[len(theirs) - 1].tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("suffix", "size", "message"),
    [
        (".bin", 30, r"a.bin is truncated: it ends at byte 30, and a.idx says 40"),
        (".bin", 44, "a.bin does not belong to its index"),
        (".idx", 40, "a.idx is truncated"),
        (".idx", 3, "a.idx is truncated: it ends at byte 3"),
    ],
)
def test_a_damaged_pair_is_explained(tmp_path, suffix, size, message):
    os.truncate(build(tmp_path / "a", [range(20)]).with_suffix(suffix), size)
    with pytest.raises(InputError, match=message):
        samples(tmp_path / "a")


def test_an_id_beyond_the_vocabulary_is_found_at_the_start_or_else_when_it_is_read(tmp_path, monkeypatch):
    build(tmp_path / "a", [range(9)], [[1, 99, *range(40)]])
    message = r"a.bin, token 10 in document 1: id 99 is outside the vocabulary of 99"
    with pytest.raises(InputError, match=message):
        samples(tmp_path / "a")
    for name, value in {"_READ_WHOLE_UP_TO": 0, "_PROBES": 4, "_PROBE_BYTES": 8}.items():
        monkeypatch.setattr(fingerprints, name, value)
    train = samples(tmp_path / "a")
    with pytest.raises(InputError, match=message):
        train[2]


def test_a_pair_may_move_but_not_change(tmp_path):
    (tmp_path / "old").mkdir()
    build(tmp_path / "old" / "a", [list(range(90)) * 9])
    run_job(tmp_path / "run", tmp_path / "old", "model.vocab_size=99", stop_at=1)
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    run_job(tmp_path / "run", moved, "model.vocab_size=99", stop_at=2)
    with (moved / "a.bin").open("r+b") as tokens:
        tokens.write(b"\1")
    with pytest.raises(InputError, match=r"data.sources\[0\]: .*new has changed"):
        run_job(tmp_path / "run", moved, "model.vocab_size=99")


def test_any_edit_of_a_large_pair_is_noticed_and_an_unchanged_one_is_not_read_again(tmp_path, monkeypatch):
    for name, value in {"_READ_WHOLE_UP_TO": 0, "_PROBES": 4, "_PROBE_BYTES": 8}.items():
        monkeypatch.setattr(fingerprints, name, value)
    monkeypatch.setattr(document_hashes, "SETTLED_AFTER_S", 0)
    reads, hash_documents = [], document_hashes._hash_documents
    monkeypatch.setattr(document_hashes, "_hash_documents", lambda *given: reads.append(1) or hash_documents(*given))
    source = build(tmp_path / "a", [list(range(90)) * 9])
    for step in (1, 2):
        run_job(tmp_path / "run", source, "model.vocab_size=99", stop_at=step)
    assert len(reads) == 1
    with source.with_suffix(".bin").open("r+b") as tokens:
        tokens.seek(100)  # between two probes
        tokens.write(b"\1")
    with pytest.raises(InputError, match=r"data.sources\[0\]: .* has changed"):
        run_job(tmp_path / "run", source, "model.vocab_size=99")


def upload(prefix, target):
    for suffix in (".bin", ".idx"):
        (target / f"a{suffix}").write(prefix.with_suffix(suffix).read_bytes())


@pytest.mark.parametrize("is_large", [False, True])
def test_a_file_that_is_replaced_under_a_job_is_refused_and_one_that_is_touched_is_not(
    store, tmp_path, monkeypatch, is_large
):
    for name, value in {"_READ_WHOLE_UP_TO": 0, "_PROBES": 4, "_PROBE_BYTES": 8}.items() if is_large else ():
        monkeypatch.setattr(fingerprints, name, value)
    upload(build(tmp_path / "old", [list(range(90))]), store)
    own_copy = pickle.loads(pickle.dumps(train := samples(store / "a")))
    if not store.is_remote:
        os.chmod(f"{store}/a.bin", 0o600)  # noqa: PTH101
    assert train[3]["input_ids"].tolist() == [12, 13, 14, 15]
    upload(build(tmp_path / "new", [list(range(90))[::-1]]), store)
    for reader in (train, own_copy):
        with pytest.raises(InputError, match=r"a.bin has changed since the run began; restore it"):
            reader[4]
    (store / "a.bin").delete()
    with pytest.raises(InputError, match=r"a.bin has gone"):
        train[4]


def test_a_nodes_own_copy_of_a_file_is_the_same_file(tmp_path):
    build(tmp_path / "a", [list(range(90))])
    train = samples(tmp_path / "a")
    for file in train.parts[0].stream.files:
        file._trusted.clear()  # as in a process that has read nothing yet
    Path(shutil.copyfile(tmp_path / "a.bin", tmp_path / "copy")).replace(tmp_path / "a.bin")
    assert train[3]["input_ids"].tolist() == [12, 13, 14, 15]


@given(st.lists(st.sampled_from([0, 1, 2, 3, 500]), min_size=1, max_size=60).filter(any))
def test_the_search_for_a_document_is_plain_bisection(tmp_path_factory, lengths):
    file = TokenFile.open(locate(build(tmp_path_factory.getbasetemp() / "searched", *([[1] * n] for n in lengths))))
    starts = [0, *accumulate(lengths)][:-1]
    tokens = [token for start in starts for token in (start - 1, start) if 0 <= token < file.size]
    assert file.document_starts(0, len(lengths) + 1).tolist() == [*starts, file.size]
    assert [file.document_at(token) for token in tokens] == [bisect_right(starts, token) - 1 for token in tokens]


@pytest.mark.thorough
def test_five_thousand_files_train_under_a_low_limit_of_open_files(tmp_path):
    (tmp_path / "many").mkdir()
    build(tmp_path / "one", [list(range(40))])
    for number, suffix in product(range(5000), (".bin", ".idx")):
        os.link(tmp_path / f"one{suffix}", tmp_path / "many" / f"{number}{suffix}")
    spec = spec_file(
        tmp_path, tmp_path / "many", "model.vocab_size=99", "train.max_steps=30", "data.allow_overlap=true"
    )
    run = tiercel("train", spec, "--no-ray", "--run-dir", tmp_path / "run", prefix=["prlimit", "--nofile=128:128"])
    assert run.returncode == 0, run.stderr
