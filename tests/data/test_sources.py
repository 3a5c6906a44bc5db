"""Which files a source is, in which format, and what is said of the others."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from tests.data.editions import stored_documents, stored_spec
from tests.support import documents_in, spec_file, tiercel_here
from tiercel.data import readers
from tiercel.errors import SpecError
from tiercel.resolving.sources import Roots
from tiercel.resolving.validation import validate_spec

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


@pytest.mark.parametrize(
    ("name", "content"),
    [("part-0", LINES), ("a.csv", b"id,body\n1,ab\n"), ("a.tsv.gz.00", gzip.compress(b"1\tab", mtime=0))],
)
def test_records_may_be_trained_on_as_they_are(tmp_path, name, content):
    source = folder_of(tmp_path, {name: content}) / name
    plain = gzip.decompress(content) if ".gz" in name else content
    with pytest.raises(SpecError, match="`format: text` to train on it as it is"):
        documents_in(source)
    assert documents_in(source, f"data.sources=[{{path: {source}, format: text}}]") == [[*plain, 256]]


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
    }
    files = dict.fromkeys(beside, b"beside") | {"data/a.jsonl": LINES * 999}
    source = folder_of(tmp_path / "set", files)
    assert documents_in(source) == DOCUMENTS * 999
    plan = json.loads(
        tiercel_here("plan", spec := spec_file(tmp_path, source, "data.allow_overlap=true"), "--json").stdout
    )
    left_out = plan["sources"][0]["left_out"]
    assert left_out == {f"{source}/{name}": what for name, what in beside.items()}
    assert "LICENSE, README.md" in tiercel_here("data", "prepare", spec).stderr
    assert documents_in(source / "README.md") == [[*b"beside", 256]]


def test_the_first_edition_reads_every_file_by_its_last_suffix(tmp_path):
    source = folder_of(tmp_path, {"README.md": b"x", "a.jsonl.00": LINES})
    assert stored_documents(1, source) == [[120, 256], [*LINES, 256]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": b"", "b.jsonl": b'{"text": ""}\n'}, "there is no text in .*a.jsonl"),
        ({"a.txt": POINTER}, "is incomplete: a.txt is a Git LFS pointer, whose content `git lfs pull`"),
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


PAGES = {f"page-{number}.md": b"x" for number in range(8)}


@pytest.mark.parametrize(
    ("files", "message", "include", "documents"),
    [
        (PAGES | {"a.jsonl": LINES}, r"mixes text \(8, such as page-0.md\) and JSONL .*include: '\*.md'", "*.md", 8),
        ({"a.jsonl": LINES, "a.parquet": PARQUET}, "mixes JSONL .* and Parquet", "*.parquet", 2),
        ({"data/a.jsonl": LINES, "load.py": b"x"}, "mixes", "data", 2),
        ({"a.jsonl": LINES, "b.jsonl": POINTER}, "incomplete: b.jsonl is a Git LFS pointer", "a.*", 2),
        ({"a.jsonl": LINES, "b.jsonl.incomplete": b"{"}, "incomplete: b.jsonl.incomplete is still", "a.jsonl", 2),
        ({"x/c4-00001-of-00004.json": LINES}, "incomplete: it has 1 of the 4 shards c4-", "c4-*", 2),
        (
            {"train/a.jsonl": LINES, "test/a.jsonl": LINES},
            "has test beside train, and would train on both",
            "train/*",
            2,
        ),
        ({"train-0.txt": b"a", "Valid_0.txt": b"b"}, "has Valid_0.txt beside train-0.txt", "*train*", 1),
    ],
)
def test_an_ambiguous_folder_is_refused_until_include_settles_it(tmp_path, files, message, include, documents):
    source = folder_of(tmp_path, files)
    with pytest.raises(SpecError, match=message):
        documents_in(source)
    assert len(documents_in(source, f"data.sources=[{{path: {source}, include: '{include}'}}]")) == documents


def test_a_glob_or_an_include_does_not_hide_an_unfinished_download_and_must_match(store):
    for name in ("a.jsonl", "b.jsonl.incomplete"):
        (store / name).write(LINES)
    for source in (f"'{store}/*.jsonl'", f"{{path: '{store}', include: '*.jsonl'}}"):
        with pytest.raises(SpecError, match=r"b\.jsonl\.incomplete is still being downloaded"):
            documents_in(store, f"data.sources=[{source}]")
    with pytest.raises(SpecError, match=r"matches its include '\*.txt'; it has files such as a.jsonl"):
        documents_in(store, f"data.sources=[{{path: '{store}', include: [a.jsonl, '*.txt']}}]")


def test_a_run_of_the_second_edition_reads_its_folder_as_it_did(tmp_path):
    source = folder_of(tmp_path, PAGES | {"a.jsonl": LINES, "b.jsonl": POINTER, "c.jsonl.incomplete": b"{"})
    assert stored_documents(2, source) == DOCUMENTS


@pytest.mark.parametrize("edition", [1, 2])
def test_only_a_stored_run_or_job_may_have_an_earlier_edition(text, edition):
    stored, of_a_driver = stored_spec(edition, text), Roots([str(text.parent)])
    given = stored.model_dump(mode="json")
    for roots in (None, of_a_driver._replace(refuses_hidden=True)):  # the command line, and a request
        for begun in (None, stored_spec(3, text)):
            with pytest.raises(SpecError, match=f"data.edition: edition {edition} .* remove the key"):
                validate_spec(given, roots, begun=begun)
        assert validate_spec(given, roots, begun=stored).data.edition == edition
        assert validate_spec(given, roots, accepted=stored).data.edition == edition
        assert validate_spec(stored_spec(3, text).model_dump(mode="json"), roots).data.edition == 3
    assert validate_spec(given, of_a_driver).data.edition == edition


RECORDS = [{"text": "ab"}, {"text": "c"}]


@pytest.mark.parametrize(
    "content",
    [json.dumps(RECORDS), json.dumps(RECORDS, indent=2), "\n".join(json.dumps(each, indent=1) for each in RECORDS)],
    ids=["an array", "an indented array", "indented records"],
)
def test_json_of_other_shapes_is_read_as_its_records(tmp_path, content):
    assert documents_in(folder_of(tmp_path, {"a.json": content.encode()})) == DOCUMENTS


def test_zstd_with_a_long_window_is_read(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = compressor.compress(LINES) + compressor.flush()  # as a stream, whose size the header cannot give
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert documents_in(folder_of(tmp_path, {"a.jsonl.zst": content})) == DOCUMENTS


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
