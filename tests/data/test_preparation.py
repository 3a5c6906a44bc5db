"""From text to the token cache."""

import bz2
import gzip
import json
import lzma
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from megatron.core.datasets.indexed_dataset import IndexedDataset

from tests.support import column, run_job, spec_file, tiercel
from tiercel.data import cache, fingerprints, readers
from tiercel.data.cache import cached_tokens, no_progress
from tiercel.data.encoding import Encoding
from tiercel.data.tokenizer import load_tokenizer
from tiercel.errors import InputError
from tiercel.resolving.sources import source_files
from tiercel.runs.folder import RunFolder
from tiercel.spec.data import Reading

DOCUMENTS = ["naïve text", "two\nlines\u2028", "😀"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
CLEAN = [token for text in DOCUMENTS for token in (*text.encode(), 256)]


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERCEL_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "cache"


def prepared(file, tokenizer="bytes", text_key="text"):
    loaded = load_tokenizer(str(tokenizer))
    return cached_tokens(
        str(file),
        source_files(str(file)),
        Encoding(loaded, loaded.eos_id, None, Reading(None, text_key)),
        no_progress,
    )


def tokens(file, **options):
    (pair,) = prepared(file, **options).opened
    return pair.read(0, pair.size).tolist()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


SAVED = {
    "plain.jsonl": LINES.encode(),
    "marked.ndjson": LINES.encode("utf-8-sig"),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-16"),
    "blank.jsonl": f'\n{{"text": ""}}\n \n{LINES.strip()}'.encode(),
    "joined.jsonl": b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    "a.json.gz": gzip.compress(LINES.encode("utf-16")),
    "frames.jsonl.zst": zstd(LINES.encode()[:9]) + zstd(LINES.encode()[9:]),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.parquet": parquet(text=["", *DOCUMENTS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_documents_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert tokens(tmp_path / name) == CLEAN


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "saved").write_text("naïve\ntext\n", encoding=encoding, newline=newline)
    assert tokens(tmp_path / "saved") == [*"naïve\ntext\n".encode(), 256]


BROKEN = {
    "a.jsonl": (f'{LINES}\n{{"text": "cut'.encode(), "a.jsonl, line 5: not valid JSON"),
    "b.jsonl": (b'{"body": "x"}', "b.jsonl, line 1: there is no key 'text', only 'body'; set data.text_key"),
    "c.jsonl": (b'{"text": null}', "line 1: 'text' is null, not text"),
    "d.json": (b'[{"text": "x"}, 1]', "d.json, record 2: expected an object"),
    "l.json": (b'[\n {"text": "x"},\n {"text" "y"}\n]', "l.json, line 3: not valid JSON"),
    "m.dat": (b"\x89PNG\r\n\x1a\n\0\0", "m.dat, line 1: not valid UTF-8"),
    "e.jsonl": (rb'{"text": "\ud800"}', "line 1: the text has half of a surrogate pair"),
    "f.txt": (b"ok\n" * 50_000 + b"\xe9t\xe9", "f.txt, line 50001: not valid UTF-8"),
    "g.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "g.jsonl.gz cannot be read beyond byte"),
    "h.txt.zst": (zstd(LINES.encode() * 9)[:-5], "h.txt.zst cannot be read beyond byte"),
    "i.parquet": (parquet(body=["x"]), "no column 'text', only 'body'"),
    "j.parquet": (parquet(text=["x", None]), "j.parquet, row 2: 'text' is None"),
    "k.parquet": (b"not parquet", "k.parquet, row 1: not valid Parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_names_its_file_and_place_and_leaves_no_entry(tmp_path, cache_dir, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(InputError, match=BROKEN[name][1]):
        prepared(tmp_path / name)
    assert [path for path in cache_dir.rglob("*") if path.is_file()] == []


def test_an_entry_is_made_once_by_content_and_encoding(tmp_path, cache_dir, tokenizer, monkeypatch):
    made, tokenize = [], cache.tokenize
    monkeypatch.setattr(cache, "tokenize", lambda *arguments: made.append(1) or tokenize(*arguments))
    monkeypatch.setattr(cache, "SETTLED_AFTER_S", -1)
    files = [tmp_path / f"{n}.jsonl" for n in range(6)]
    for file in files:
        file.write_text('{"text": "abc", "title": "x"}\n' * 5000)
    with ThreadPoolExecutor(6) as pool:
        assert len({entry.indexes[0] for entry in pool.map(prepared, files)}) == 1
    assert len(list((cache_dir / "tokens").iterdir())) == 2
    made.clear()
    times = files[0].stat()
    files[0].write_text('{"text": "abd", "title": "x"}\n' * 5000)
    os.utime(files[0], ns=(times.st_atime_ns, times.st_mtime_ns))
    variants = [
        prepared(files[0]),
        prepared(files[1]),
        prepared(files[1], tokenizer),
        prepared(files[1], text_key="title"),
    ]
    assert (len({entry.fingerprint for entry in variants}), len(made)) == (4, 3)


@pytest.mark.parametrize("style", ["byte level", "space first"])
def test_a_long_text_has_the_tokens_of_one_call(tmp_path, text, tokenizer, style):
    whole = "".join(file.read_text() for file in sorted(text.iterdir())) * 25
    assert len(whole) > 2 * readers.CHUNK_CHARACTERS
    plain = tokenizers.Tokenizer.from_file(str(tokenizer))
    plain.no_truncation()
    if style == "space first":
        plain.normalizer = tokenizers.normalizers.Prepend(" ")
        plain.save(str(tokenizer := tmp_path / "tokenizer.json"))
    (tmp_path / "long.txt").write_text(whole)
    assert tokens(tmp_path / "long.txt", tokenizer=tokenizer) == [*plain.encode(whole).ids, 0]


def test_the_end_token_is_the_one_named_beside_the_tokenizer(tmp_path, tokenizer):
    shutil.copy(tokenizer, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "7"}, "auto_map": {"x": "code.Run"}}')
    (tmp_path / "code.py").write_text("raise SystemExit")
    loaded = load_tokenizer(str(tmp_path))
    assert loaded.decode([loaded.eos_id]) == "7"
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match=r"is not a tokenizer\.json"):
        load_tokenizer(str(tmp_path))


@pytest.mark.slow
def test_prepare_writes_the_same_megatron_files_on_any_number_of_processes(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abcde"}\n{"text": "fgh"}\n{"text": "ijkl"}\n' * 50_000)
    for count in (1, 4):
        run = tiercel("data", "prepare", "a.jsonl", "--output", f"out/{count}", "--processes", count, cwd=tmp_path)
        said = [line for line in run.stderr.splitlines() if not line.startswith("tokenizing a.jsonl: ")]  # if slow
        assert (run.stdout, said) == (f"out/{count}\n", ["a.jsonl: 750,000 tokens"])
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"out/1.{suffix}").read_bytes() == (tmp_path / f"out/4.{suffix}").read_bytes()
    written = IndexedDataset(str(tmp_path / "out/4"))
    assert (written.sequence_lengths.tolist(), written[1].tolist()) == ([6, 4, 5] * 50_000, [*b"fgh", 256])
    assert "out/4.idx exists" in tiercel("data", "prepare", "a.jsonl", "--output", "out/4", cwd=tmp_path).stderr


@pytest.mark.slow
def test_a_job_uses_what_prepare_made_and_show_gives_its_samples(tmp_path, text, tokenizer):
    keys = (f"data.tokenizer={tokenizer}", "data.skip_samples=[[5, 9]]", "train.max_steps=2")
    spec = spec_file(tmp_path, text, *keys)
    prefix = tiercel("data", "prepare", spec).stdout.strip()
    records = run_job(tmp_path / "run", text, *keys)
    manifest = RunFolder(tmp_path / "run").read_manifest()
    assert manifest.data["sources"][0].indexes == [f"{prefix}.idx"]
    assert (manifest.spec.model.vocab_size, manifest.spec.data.eod_token_id) == (300, 0)

    shown = json.loads(tiercel("data", "show", tmp_path / "run", "--step", 2, "--json").stdout)
    assert (shown["data_hash"], column(shown["samples"], "position")) == (records[1]["data_hash"], [4, 9, 10, 11])
    for sample in shown["samples"]:
        assert sample["file"] == str(sorted(text.iterdir())[sample["document"]])
        assert sample["text"].partition("<|endoftext|>")[0] in Path(sample["file"]).read_text()
    assert shown["samples"][0]["text"] in tiercel("data", "show", spec, "--step", 2).stdout


def test_a_tokenizer_may_move_but_not_change(tmp_path, text, tokenizer):
    run_job(tmp_path / "run", text, f"data.tokenizer={tokenizer}", stop_at=1)
    moved = tmp_path / "moved.json"
    moved.write_text(json.dumps(definition := json.loads(tokenizer.read_text())))
    run_job(tmp_path / "run", text, f"data.tokenizer={moved}", stop_at=2)
    definition["model"]["merges"].pop()
    moved.write_text(json.dumps(definition))
    with pytest.raises(InputError, match=r"data.tokenizer: the tokenizer \(.*moved.json\) of .*text has changed"):
        run_job(tmp_path / "run", text, f"data.tokenizer={moved}")


def test_a_hub_name_is_fetched_once_and_a_resume_needs_no_hub(tmp_path, text, tokenizer, monkeypatch):
    """Through the hub client's own offline cache."""
    from huggingface_hub import constants

    model = tmp_path / "hub" / "models--someone--tiny"
    for folder in ("refs", f"snapshots/{'a' * 40}"):
        (model / folder).mkdir(parents=True)
    (model / "refs" / "main").write_text("a" * 40)
    shutil.copy(tokenizer, snapshot := model / "snapshots" / ("a" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"cannot get the tokenizer_config\.json"):  # it may name the end token
        run_job(tmp_path / "run", text, "data.tokenizer=someone/tiny")
    (snapshot / "tokenizer_config.json").write_text("{}")
    run_job(tmp_path / "run", text, "data.tokenizer=someone/tiny", stop_at=1)
    shutil.rmtree(model)
    assert len(run_job(tmp_path / "run", text, "data.tokenizer=someone/tiny", stop_at=2)) == 2
    with pytest.raises(InputError, match=r"cannot get the tokenizer\.json of someone/tiny"):
        run_job(tmp_path / "other", text, "data.tokenizer=someone/tiny")


def test_tokenizing_goes_on_from_the_files_that_were_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SMALLEST_ENTRY", 1)
    made, tokenize = [], cache.tokenize
    monkeypatch.setattr(
        cache, "tokenize", lambda files, *rest: made.append(files[0].place.name) or tokenize(files, *rest)
    )
    (tmp_path / "text").mkdir()
    for name, content in {"a": '{"text": "a"}', "b": '{"text": "b"}', "c": "cut"}.items():
        (tmp_path / "text" / f"{name}.jsonl").write_text(content)
    with pytest.raises(InputError, match="not valid JSON"):
        prepared(tmp_path / "text")
    (tmp_path / "text" / "c.jsonl").write_text('{"text": "c"}')
    assert [file.read(0, 2).tolist() for file in prepared(tmp_path / "text").opened] == [
        [97, 256],
        [98, 256],
        [99, 256],
    ]
    assert made == ["a.jsonl", "b.jsonl", "c.jsonl", "c.jsonl"]


def test_text_that_is_cut_into_other_files_has_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SMALLEST_ENTRY", 1)
    monkeypatch.setattr(fingerprints, "_TOKENS_AT_ONCE", 4)
    (tmp_path / "lines").mkdir()
    for number, line in enumerate(LINES.split("\n")):
        (tmp_path / "lines" / f"{number}.jsonl").write_text(line)
    (tmp_path / "whole.jsonl").write_text(LINES)
    (tmp_path / "other.jsonl").write_text(LINES.replace("two", "tw0"))
    lines, whole, other = (prepared(tmp_path / name) for name in ("lines", "whole.jsonl", "other.jsonl"))
    assert [fingerprints.has_same_tokens(lines, now) for now in (whole, other)] == [True, False]


def test_damaged_tokens_in_the_cache_have_a_cure(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    os.truncate(prepared(tmp_path / "a.jsonl").indexes[0], 40)
    with pytest.raises(InputError, match="cached tokens are damaged") as caught:
        prepared(tmp_path / "a.jsonl")
    Path(str(caught.value).rpartition("delete ")[2]).unlink()
    assert tokens(tmp_path / "a.jsonl") == CLEAN
