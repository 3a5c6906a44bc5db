"""Which files a source is, in which format, and what is said of the others."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import document, documents_in, spec_file, tiercel_here
from tiercel.data import readers
from tiercel.data.preparation import source_warnings
from tiercel.resolving.validation import validate_spec
from tiercel.spec.errors import SpecError

LINES = b'{"text": "ab", "url": "x"}\n{"text": "c", "url": "y"}\n'
DOCUMENTS = [[97, 98, 256], [99, 256]]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n".encode()
pyarrow.parquet.write_table(pyarrow.table({"text": ["ab", "c"]}), _sink := pyarrow.BufferOutputStream())
PARQUET = _sink.getvalue().to_pybytes()


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


SHARDS = {
    **dict.fromkeys(("a.jsonl-00000-of-00002", "a.jsonl.00", "a.jsonlines", "a.json_part-3"), LINES),
    **dict.fromkeys(("c4.00000-of-01024.json.gz", "a.jsonl.gz-00001-of-00002", "a.jsonl.gzip"), gzip.compress(LINES)),
    **dict.fromkeys(("part-0.snappy.parquet", "a.parquet.snappy", "a.pq", "a.parquet.gzip"), PARQUET),
}


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_is_read_in_the_format_of_its_name(tmp_path, name):
    assert documents_in(folder_of(tmp_path, {name: SHARDS[name]}) / name) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("part-00000", LINES, "jsonl"),
        ("a.txt", LINES, "jsonl"),
        ("a.zst", pyarrow.compress(LINES, "zstd", asbytes=True), "jsonl"),
        ("000000_0", PARQUET, "parquet"),
    ],
)
def test_an_ambiguous_file_is_refused_until_its_format_is_given(tmp_path, name, content, cure):
    source = folder_of(tmp_path, {name: content}) / name
    with pytest.raises(SpecError, match=f"{name} .*give its source `format: {cure}`"):
        documents_in(source)
    assert documents_in(source, f"data.sources=[{{path: {source}, format: {cure}}}]") == DOCUMENTS


@pytest.mark.parametrize(("name", "content"), [("part-0", LINES), ("a.csv", b"id,text\n1,ab\n")])
def test_records_may_be_trained_on_as_they_are(tmp_path, name, content):
    source = folder_of(tmp_path, {name: content}) / name
    with pytest.raises(SpecError, match="`format: text` to train on it as it is"):
        documents_in(source)
    assert documents_in(source, f"data.sources=[{{path: {source}, format: text}}]") == [[*content, 256]]


def test_each_source_has_its_own_key(tmp_path):
    source = folder_of(tmp_path, {"a.jsonl": LINES}) / "a.jsonl"
    both = f"data.sources=[{{path: {source}, text_key: url}}, {source}]"
    assert documents_in(source, both) == [[120, 256], [121, 256], *DOCUMENTS]


def test_what_stands_beside_the_data_is_left_out_and_listed(tmp_path):
    beside = {
        **dict.fromkeys(("README.md", "LICENSE"), "a card or a licence"),
        **dict.fromkeys(("SHA256SUMS", "data/a.jsonl.md5"), "a checksum"),
        "data/_SUCCESS": "a marker",
        "dataset_infos.json": "metadata",
        "load.py": "not data",
        "data/c.jsonl.incomplete": "unfinished",
        "data/b.jsonl": "a Git LFS pointer",
    }
    files = dict.fromkeys(beside, b"beside") | {"data/a.jsonl": LINES * 999, "data/b.jsonl": POINTER}
    source = folder_of(tmp_path / "set", files)
    assert documents_in(source) == DOCUMENTS * 999
    plan = json.loads(tiercel_here("plan", spec := spec_file(tmp_path, source), "--json").stdout)
    left_out = {name: what.partition(",")[0] for name, what in plan["sources"][0]["left_out"].items()}
    assert left_out == {f"{source}/{name}": what for name, what in beside.items()}
    assert "LICENSE, README.md" in tiercel_here("data", "prepare", spec).stderr
    assert documents_in(source / "README.md") == [[*b"beside", 256]]


def test_the_first_edition_reads_every_file_by_its_last_suffix(tmp_path):
    source = folder_of(tmp_path, {"README.md": b"x", "a.jsonl.00": LINES})
    assert documents_in(source, "data.edition=1") == [[120, 256], [*LINES, 256]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": b"", "b.jsonl": b'{"text": ""}\n'}, "there is no text in .*a.txt"),
        ({"a.txt": POINTER}, "holds no data; a.txt is a Git LFS pointer, whose content `git lfs pull`"),
        ({"README.md": b"card", "_SUCCESS": b""}, "holds no data"),
        ({"a.ds": b"\1\0", "a.ds.index": b"\1"}, "datatrove's own tokens; name the text"),
        ({"a.bin": b"\1\0"}, "a.idx is missing"),
        ({"a.bin": b"\1\0", "a.idx": b"TNTIDX\0\0" + bytes(40)}, "early lazy or cached kind"),
        ({"a.txt": gzip.compress(b"text")}, r"is compressed; add \.gz"),
    ],
)
def test_a_source_with_nothing_to_read_says_why(tmp_path, files, message):
    with pytest.raises(SpecError, match=message):
        documents_in(folder_of(tmp_path, files), "data.tokenizer=bytes")


def test_text_that_is_both_held_out_and_trained_on_is_announced(tmp_path):
    folder_of(tmp_path, {"all/a.txt": b"one", "all/b.txt": b"two!", "copy.txt": b"two!", "other.txt": b"six!"})
    folder_of(tmp_path, {"splits/train-0.txt": b"a", "splits/test-0.txt": b"b"})
    (tmp_path / "link.txt").symlink_to(tmp_path / "all/a.txt")

    def said(trained, validated=""):
        sources, validation = ([str(tmp_path / name) for name in names.split()] for names in (trained, validated))
        keys = {"sources": sources, "validation": validation or None}
        return " ".join(source_warnings(validate_spec(document("x", f"data={json.dumps(keys)}"))))

    assert "both hold a.txt, so one may train on text that the other holds out" in said("all all/a.txt")
    assert "both hold a.txt, so validation is on text that is trained on" in said("all", "link.txt")
    assert "both hold b.txt, so validation is on text that is trained on" in said("all", "copy.txt")
    assert "also trains on test-0.txt" in said("splits")
    assert said("all other.txt") == said("all", "other.txt") == said("all all") == ""


def test_a_record_past_the_limit_is_refused_without_reading_it_all(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_RECORD", 2**18)
    source = folder_of(tmp_path, {"a.jsonl": LINES + b'{"text": "' + b"a" * 2**25 + b'"}\n'})
    tracemalloc.start()
    try:
        with pytest.raises(SpecError, match=r"a\.jsonl, line 3: a record may have at most"):
            documents_in(source)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
