"""From records to packed samples."""

import json
import random
from itertools import pairwise

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.records import TEMPLATE, chat, for_chats, jsonl, source, sums
from tests.support import corpus_of, document, spec_file, tiercel_here
from tiercel.data import packing
from tiercel.data.corpus import Corpus
from tiercel.data.preparation import prepare_data
from tiercel.data.sample_hash import data_hash, hash_samples
from tiercel.data.tokenizer import Tokenizer, load_tokenizer
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec

IN_ORDER = ("data.shuffle=false", "data.validation_fraction=0", "train.val_every=0")


def prepared(path, kind, *keys):
    return corpus_of(validate_spec(document(path, source(path, kind), *keys)))


def records_in(parts):
    """By number, each as text in which what counts is in upper case and the end token is $."""
    found = {}
    for part in parts:
        for numbers, lengths, tokens in map(part.stream.records, map(part.source_index, range(part.size))):
            for number, own in zip(numbers, np.split(tokens, np.cumsum(lengths)), strict=False):
                assert number not in found
                found[number] = "".join("$" if t == 256 else chr(t).upper() if t >= 0 else chr(~t) for t in own)
    return found


def test_a_sample_has_whole_records_with_resets_and_only_the_answers_count(tmp_path):
    pairs = [{"prompt": "ab", "completion": "c"}, {"prompt": "", "completion": "dé"}]
    keys = ("batch.seq_length=9", "data.reset_at_documents=false", *IN_ORDER)
    sample = prepared(jsonl(tmp_path / "a.jsonl", pairs), "completion", *keys)[1].train[0]
    assert {key: value.tolist() for key, value in sample.items()} == {
        "input_ids": [*b"abc", 256, *"dé".encode(), 256, 0],
        "labels": [*b"bc", 256, *"dé".encode(), 256, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 0],
        "loss_mask": [False, True, True, False, True, True, True, False, False],
        "padding_mask": [False] * 8 + [True],
    }


def test_a_token_across_the_joint_counts_and_the_beginning_token_does_not(tmp_path, tokenizer):
    file = jsonl(tmp_path / "a.jsonl", [{"prompt": "2 ti", "completion": "mes 3"}])
    keys = (f"data.tokenizer={tokenizer}", "data.bos_token_id=5", *IN_ORDER)
    sample, reader = prepared(file, "completion", *keys)[1].train[0], load_tokenizer(str(tokenizer))
    assert sample["input_ids"][0] == 5
    assert reader.decode(sample["labels"][sample["loss_mask"]].tolist()) == " times 3<|endoftext|>"


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_places_everything_once_and_leaves_no_two_groups_that_would_fit_in_one(lengths):
    groups = packing.best_fit(lengths, 20)
    assert sorted(place for group in groups for place in group) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[place] for place in group) for group in groups)
    assert max(sizes, default=0) <= 20
    assert all(first + second > 20 for first, second in pairwise(sizes))


def test_mixed_lengths_fill_the_samples_and_long_records_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_TOKENS", 500)
    chance = random.Random(0)
    pairs = [{"prompt": f"{n}:", "completion": "x" * int(chance.lognormvariate(3.5, 0.9))} for n in range(3000)]
    (folder := tmp_path / "records").mkdir()
    jsonl(folder / "a.jsonl", pairs[:1000]), jsonl(folder / "b.jsonl", pairs[1000:])
    whole = {n: pair["prompt"] + pair["completion"].upper() + "$" for n, pair in enumerate(pairs)}
    fitting = {n: text for n, text in whole.items() if len(text) <= 129}
    keys = ("batch.seq_length=128", "data.long_records=drop", *IN_ORDER)
    spec = spec_file(tmp_path, folder, source(folder, "completion"), *keys)
    estimate = json.loads(tiercel_here("plan", spec, "--json").stdout)
    train = prepared(folder, "completion", *keys)[1].train
    assert records_in(train.parts) == fitting
    positions, tokens = train.parts[0].size * 129, sum(map(len, fitting.values()))
    assert tokens / positions > 0.95

    plan = json.loads(tiercel_here("plan", spec, "--json").stdout)
    counted = sum(len(text.partition(":")[2]) for text in fitting.values()) / (train.parts[0].size * 128)
    assert (plan["counted"], estimate["counted"]) == (pytest.approx(counted), pytest.approx(counted, abs=0.02))
    assert plan["phases"][0]["sources"][0]["padding"] == pytest.approx(1 - tokens / positions)
    note = f"{3000 - len(fitting)} of the 3,000 records of {folder} have more than 128 + 1 tokens, and are left out."
    assert note in plan["warnings"]
    assert note in tiercel_here("data", "prepare", spec).stderr
    assert f"{counted:.1%} of the tokens" in tiercel_here("plan", spec).stdout


LONG_AND_SHORT = [
    {"prompt": "a", "completion": "b"},
    {"prompt": "cd", "completion": "efghijkl"},
    {"prompt": "mnopqrst", "completion": "u"},
]


@pytest.mark.parametrize("role", ["sources", "validation"])
def test_long_records_are_refused_with_the_length_that_fits_them(tmp_path, role):
    short = jsonl(tmp_path / "short.jsonl", [{"prompt": "x", "completion": "y"}])
    keys = (source(jsonl(tmp_path / "a.jsonl", LONG_AND_SHORT), "completion", role), *IN_ORDER)
    with pytest.raises(SpecError, match=rf"data.{role}\[0\]: 2 of the 3 records .* batch.seq_length to 10, which"):
        prepared(short, "completion", *keys, "batch.seq_length=6")
    with pytest.raises(SpecError, match="1 of the 3 records"):
        prepared(short, "completion", *keys, "batch.seq_length=9")
    prepared(short, "completion", *keys, "batch.seq_length=10")


@pytest.mark.parametrize(("rule", "kept"), [("drop", {0: "aB$"}), ("truncate", {0: "aB$", 1: "cdEFGHI"})])
def test_long_records_may_be_dropped_or_truncated_in_training_and_in_validation(tmp_path, rule, kept):
    file, copy = (jsonl(tmp_path / name, LONG_AND_SHORT * n) for name, n in (("a.jsonl", 1), ("b.jsonl", 2)))
    keys = ("batch.seq_length=6", f"data.long_records={rule}", source(copy, "completion", "validation"), *IN_ORDER)
    corpus = prepared(file, "completion", *keys)[1]
    assert records_in(corpus.train.parts) == kept
    assert records_in(corpus.held_out()) == kept | {number + 3: text for number, text in kept.items()}


def test_a_phase_may_truncate_what_an_earlier_one_dropped(tmp_path):
    phases = "phases=[{until_step: 5}, {data: {long_records: truncate}}]"
    keys = ("batch.seq_length=6", "data.long_records=drop", phases, *IN_ORDER)
    spec, first = prepared(jsonl(tmp_path / "a.jsonl", LONG_AND_SHORT), "completion", *keys)
    second = Corpus(spec, prepare_data(spec, Tokenizer()), 6)
    assert [len(records_in(corpus.train.parts)) for corpus in (first, second)] == [1, 2]


def test_a_completion_that_spells_its_end_token_gets_no_second(tmp_path, tokenizer):
    pairs = [{"prompt": "2 times", "completion": f" 3{end}"} for end in ("", "<|endoftext|>", "<|endoftext|>\n")]
    corpus = prepared(jsonl(tmp_path / "a.jsonl", pairs), "completion", f"data.tokenizer={tokenizer}", *IN_ORDER)[1]
    assert len(set(records_in(corpus.train.parts).values())) == 1


def test_the_same_records_are_held_out_at_every_length(tmp_path):
    phases = "phases=[{until_step: 5}, {batch: {seq_length: 50}}]"
    spec, first = prepared(jsonl(tmp_path / "a.jsonl", sums(200)), "completion", phases)
    for corpus in (first, Corpus(spec, prepare_data(spec, Tokenizer()), 6)):
        assert sorted(records_in(corpus.train.parts)) == [number for number in range(200) if number % 20 != 19]
        assert sorted(records_in(corpus.held_out())) == list(range(19, 200, 20))


def test_data_show_marks_what_counts(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"prompt": "1+1=", "completion": "2"}, {"prompt": "2+2=", "completion": "4"}])
    keys = (source(file, "completion"), "batch={seq_length: 15, micro_batch_size: 1, global_batch_size: 1}", *IN_ORDER)
    printed = tiercel_here("data", "show", spec := spec_file(tmp_path, file, *keys)).stdout
    assert "records 0, 1, in which ⟦4 tokens⟧ count, and 4 of padding\n1+1=⟦2<eod>⟧2+2=⟦4<eod>⟧\n" in printed
    shown = json.loads(tiercel_here("data", "show", spec, "--json").stdout)
    assert shown["data_hash"] == data_hash(
        [hash_samples(np.array([*b"1+1=2", 256, *b"2+2=4", 256, 0, 0, 0, 0]).reshape(len(shown["samples"]), -1))]
    )


def test_parquet_gives_what_jsonl_gives(tmp_path, tokenizer):
    chats, keys = [chat("a", "b"), chat("é", "2 times", "c", "d")], (f"data.tokenizer={tmp_path}/t", *IN_ORDER)
    for_chats(tokenizer, tmp_path / "t")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    files = (tmp_path / "a.parquet", jsonl(tmp_path / "a.jsonl", chats))
    first, second = (records_in(prepared(file, "chat", "batch.seq_length=99", *keys)[1].train.parts) for file in files)
    assert (len(first), first) == (2, second)


def answer(**keys):
    question, reply = chat("a", "b")["messages"]
    return {"messages": [question, reply | keys]}


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("completion", {"prompt": "a"}, "there is no key 'completion', only 'prompt'"),
        ("completion", {"prompt": 1, "completion": "a"}, "'prompt' is 1, not text"),
        ("completion", {"prompt": "", "completion": ""}, "both empty"),
        ("completion", {"prompt": "\ud800", "completion": "a"}, "surrogate"),
        ("completion", {"prompt": "a" * 2**22, "completion": "a"}, "at most 4,194,304 characters"),
        ("completion", [], "expected an object with the keys 'prompt' and 'completion'"),
        ("completion", chat("a", "b"), "this record is a chat; give its source `kind: chat`"),
        ("completion", sums(1)[0] | {"weight": 0}, "'weight' weighs the record"),
        ("chat", {"text": "a"}, "its keys are 'text'; give it 'messages'"),
        ("chat", {"messages": [{"content": "a"}]}, "the role of message 1 is missing"),
        ("chat", {"messages": [{"role": "assistant"}]}, "'content' of message 1 is missing"),
        ("chat", {"messages": [{"role": "bot", "content": "a"}]}, "knows the role 'bot' of message 1"),
        ("chat", chat("a"), "no message has the role 'assistant', only 'user'"),
        ("chat", chat("a", [{"type": "image"}]), "'content' of message 2 has the part .*, which is not text"),
        ("chat", chat("a", 3), "'content' of message 2 is 3, not text"),
        ("chat", chat("a", "\ufdd0"), "noncharacters"),
        ("chat", chat("a", "b") | {"tools": [1]}, "'tools' is not a list of objects"),
        ("chat", chat("a", "b") | {"rejected": "c"}, "'rejected' may be a preference"),
        ("chat", chat("a", "b") | {"documents": [{"text": "c"}]}, "does not read 'documents'"),
        ("chat", chat("a", "b") | {"chat_template_kwargs": {"messages": []}}, "may not set the messages"),
        ("chat", answer(weight=0.5), "'weight' of message 2 is 0.5; write 0 or 1"),
        ("chat", answer(weight=0), "none of the assistant's messages is to be trained on"),
        ("chat", answer(train_detail=[1]), "reads the key 'train_detail' of message 2; .* ignore_keys"),
        ("chat", answer(thinking="c", reasoning="d"), "the keys for the reasoning of message 2 differ"),
        ("chat", answer(tool_calls=[{"name": "f", "arguments": "{"}]), "'arguments' of message 2 is a string, and not"),
        ("chat", answer(tool_responses=[{"response": 1}]), "'tool_responses' of message 2 would be trained on"),
        ("chat", {"messages": [{"role": "user", "content": "a", "weight": 1}]}, "asks to train on the user's words"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_refused_with_its_file_and_line(tmp_path, kind, record, message):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    file = jsonl(tmp_path / "a.jsonl", [sums(1)[0] | chat("a", "b"), record])
    with pytest.raises(SpecError, match=rf"data.sources\[0\]: {file}, line 2: .*{message}"):
        prepared(file, kind, f"data.chat_template={template}")


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("chat", (), "name a Jinja file in data.chat_template"),
        ("chat", ("data.special_tokens=text",), "data.special_tokens: a chat template spells"),
        ("chat, text_key: a", (), "the keys of a chat record are fixed"),
        ("chat, format: text", (), "chat records are in jsonl, parquet or arrow"),
        (
            "completion",
            ("batch.seq_length=2", "data.long_records=drop"),
            "of its 20 records, 20 have more than 2 \\+ 1 tokens",
        ),
        ("completion", ("batch.seq_length=8", "data.long_records=drop"), "every held-out record is too long"),
        ("completion", ("phases=[{data: {chat_template: /no}}]",), r"phases\[0\].data.chat_template: /no is not a"),
    ],
)
def test_settings_that_cannot_serve_are_refused(tmp_path, kind, keys, message):
    with pytest.raises(SpecError, match=message):
        prepared(jsonl(tmp_path / "a.jsonl", sums(20)), kind, *keys)
