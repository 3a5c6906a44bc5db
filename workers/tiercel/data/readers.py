"""Text, JSONL and Parquet files as a stream of bounded chunks. Parsing is left to whoever tokenizes a chunk."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError, is_transient
from tiercel.resolving.formats import compression_of, named_format
from tiercel.spec.data import Reading
from tiercel.spec.text import encoding_of
from tiercel.storage import File, Place

CHUNK_CHARACTERS = 2**16
LONGEST_RECORD = 2**26  # characters of a JSONL line, or of a value in Parquet
_LONGEST_FOR_TUNING = 2**22  # such a record cannot be tokenized in pieces
_TOO_LONG = f"a record may have at most {LONGEST_RECORD:,} characters; split it, or save it as a text file"
_SET_THE_KEY = "set data.text_key, or the source's"
_CONTEXT = 128  # characters on each side of a cut that are tokenized to try it
_CUTS_TO_TRY = 16
_JSON_OF_MANY_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_NOT_SPACE = re.compile(r"\S")
_LONGEST_JSON = 2**27  # characters of a file that has to be parsed at once
_RECORDS_PER_CHUNK = 64
_SIGNATURES = {
    b"PAR1\x15": "is Parquet; give its source `format: parquet`",
    **{
        signature: f"is compressed; add {suffix} to its name"
        for signature, suffix in {b"\x1f\x8b\x08": ".gz", b"\x28\xb5\x2f\xfd": ".zst", b"\xfd7zXZ": ".xz"}.items()
    },
    b"PK\x03\x04": "is an archive; unpack it, and name its folder",
}


class Chunk(NamedTuple):
    file: Place
    texts: list[str]
    first_line: int | None = None  # if the texts are JSON lines still
    is_open: bool = False  # its only text is a document that goes on in the next chunk
    unit: str = "line"

    def documents(self, text_key: str) -> list[str]:
        if self.first_line is None:
            return self.texts
        records = self.objects(f"the key {text_key!r}")
        return [self.text_in(record, text_key, line, _SET_THE_KEY) for line, record in records]

    def objects(self, keys: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each with the number of its line. `keys` says what is expected of them."""
        for number, text in enumerate(self.texts, self.first_line or 1):
            if not (line := text.strip().removeprefix("\ufeff")):
                continue
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                fault = f"not valid JSON ({getattr(error, 'msg', error)}); write one whole object on each line"
                raise self.fault(number, fault) from None
            if not isinstance(record, dict):
                raise self.fault(number, f"expected an object with {keys}; mend or remove the {self.unit}")
            yield number, record

    def text_in(self, record: dict[str, Any], key: str, line: int, if_missing: str = "add it") -> str:
        if key not in record:
            raise self.fault(line, f"there is no key {key!r}, only {', '.join(map(repr, record))[:200]}; {if_missing}")
        if not isinstance(text := record[key], str):
            raise self.fault(line, f"{key!r} is {json.dumps(text)[:40]}, not text; mend or remove the {self.unit}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.fault(line, "the text has half of a surrogate pair; mend or remove the line") from None
        return text

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self.file}, {self.unit} {line}: {message}")


def read_chunks(
    stored: File, reading: Reading, tokenizer: Tokenizer, advance: Callable[[int], None]
) -> Generator[Chunk, None, None]:
    """`advance` is told how many more bytes of the file are done."""
    file, kind, done = stored.place, named_format(stored.place, reading), 0
    try:
        with stored.open() as raw:
            if kind == "parquet":
                chunks = _parquet(file, raw, reading)
            elif kind == "jsonl":
                chunks = _lines(file, _as_text(file, raw, reading), reading)
            else:
                chunks = _text(file, _as_text(file, raw, reading), tokenizer, reading, is_named=bool(kind))
            for chunk in chunks:
                yield chunk if reading.kind == "text" else _short_enough(chunk)
                reached = done if raw.closed else max(done, raw.tell())
                advance(reached - done)
                done = reached
    except _read_errors() as error:
        if is_transient(error):
            raise
        raise InputError(
            f"{file} cannot be read beyond byte {done} ({error}); copy it again, or mend its name"
        ) from None
    advance(stored.size - done)


def _short_enough(chunk: Chunk) -> Chunk:
    for line, text in enumerate(chunk.texts, chunk.first_line or 1):
        if len(text) > _LONGEST_FOR_TUNING:
            raise chunk.fault(line, f"such a record may have at most {_LONGEST_FOR_TUNING:,} characters; remove it")
    return chunk


def _read_errors() -> tuple[type[Exception], ...]:
    zstd = sys.modules.get("backports.zstd")  # it is imported only for a file that needs it
    return OSError, EOFError, UnicodeDecodeError, lzma.LZMAError, zlib.error, *([zstd.ZstdError] if zstd else [])


def _open_zstd(raw: IO[bytes]) -> Any:
    """Large public dumps are made with `zstd --long=31`, whose window a decoder refuses unless it is told."""
    from backports import zstd

    return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


def _as_text(file: Place, raw: IO[bytes], reading: Reading) -> io.TextIOWrapper:
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zstd": _open_zstd}
    compression = compression_of(file, reading)
    plain: Any = openers[compression](raw) if compression else raw
    buffered = io.BufferedReader(plain)
    for signature, fault in _SIGNATURES.items():
        if buffered.peek(8).startswith(signature):
            raise InputError(f"{file} {fault}")
    # Bad bytes become lone surrogates, so that `_check` can tell their line.
    return io.TextIOWrapper(buffered, encoding_of(buffered.peek(4), str(file)), errors="surrogateescape")


def _check(file: Place, text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(
            f"{file}, line {line}: not valid UTF-8; save it as UTF-8, or if it is not text, leave it out"
        ) from None


def _lines(file: Place, text: io.TextIOWrapper, reading: Reading) -> Iterator[Chunk]:
    line, limit = 1, -1 if reading.is_first_edition else LONGEST_RECORD + 1
    while block := text.read(CHUNK_CHARACTERS):
        if line == 1 and _JSON_OF_MANY_LINES.match(block):
            yield from _whole_json(file, block + text.read(_LONGEST_JSON))
            return
        *lines, last = block.split("\n")
        if last:
            lines.append(last + text.readline(limit).removesuffix("\n"))
            if 0 < limit <= len(lines[-1]):
                raise InputError(f"{file}, line {line + len(lines) - 1}: {_TOO_LONG}")
        _check(file, "\n".join(lines), line)
        yield Chunk(file, lines, line)
        line += len(lines)


def _whole_json(file: Place, text: str) -> Iterator[Chunk]:
    """Read an array of records, or indented records one after another, as if each were a line."""
    if len(text) > _LONGEST_JSON:
        raise InputError(
            f"{file} is a JSON array or indented JSON, which may have at most {_LONGEST_JSON:,} characters; write a "
            "record on each line, as `jq -c '.[]'` does of an array"
        )
    _check(file, text, 1)
    decoder, records, at = json.JSONDecoder(strict=False), [], 0
    while value_start := _NOT_SPACE.search(text, at):
        try:
            value, at = decoder.raw_decode(text, value_start.start())
        except (json.JSONDecodeError, RecursionError) as error:
            fault = f"not valid JSON ({getattr(error, 'msg', error)}); mend it there"
            raise InputError(f"{file}, line {getattr(error, 'lineno', 1)}: {fault}") from None
        records += value if isinstance(value, list) else [value]
    for first in range(0, len(records), _RECORDS_PER_CHUNK):
        lines = [json.dumps(record, ensure_ascii=False) for record in records[first : first + _RECORDS_PER_CHUNK]]
        yield Chunk(file, lines, first + 1, unit="record")


def _refuse_records(file: Place, beginning: str, reading: Reading, *, is_named: bool) -> None:
    """Records that are read as one text would train on their syntax. A name that says text needs more proof."""
    first, as_text = beginning.lstrip().partition("\n")[0], "or `format: text` to train on it as it is"
    if not is_named and reading.edition > 2 and re.match(r'\s*\[\s*\{\s*"', beginning):
        raise InputError(f"{file} looks like a JSON array; give its source `format: jsonl`, {as_text}")
    is_json = bool(re.match(r'\{\s*"', first)) and (not is_named or f'"{reading.text_key}"' in first)
    if is_json and "\n" in beginning.strip():  # or the line may go on
        is_json = False
        with suppress(ValueError, RecursionError):
            is_json = isinstance(json.loads(first, strict=False), dict)
    if is_json:
        raise InputError(f"{file} looks like JSON lines; give its source `format: jsonl`, {as_text}")


def _text(
    file: Place, text: io.TextIOWrapper, tokenizer: Tokenizer, reading: Reading, *, is_named: bool
) -> Iterator[Chunk]:
    """A text file is one document, of any size."""
    first = text.read(CHUNK_CHARACTERS)
    if not (reading.format or reading.is_first_edition):
        _refuse_records(file, first, reading, is_named=is_named)

    def blocks() -> Iterator[str]:
        line = 1
        for block in chain([first], iter(lambda: text.read(CHUNK_CHARACTERS), "")):
            _check(file, block, line)
            line += block.count("\n")
            yield block

    return (Chunk(file, [piece], is_open=goes_on) for piece, goes_on in pieces_of(blocks(), tokenizer))


def pieces_of(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[str, bool]]:
    """One text in pieces that can be tokenized apart, each with whether another follows."""
    pending = ""
    for block in blocks:
        pending += block
        if len(block) == CHUNK_CHARACTERS and (cut := _safe_cut(pending, tokenizer)):
            yield pending[: cut[0]], True
            pending = pending[cut[1] :]
    yield pending, False


def _safe_cut(text: str, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Where a piece can end and the next begin, so that their tokens are those of the uncut text."""
    last = len(text) - _CONTEXT
    gaps = (at for at in range(last, last - CHUNK_CHARACTERS // 2, -1) if text[at].isspace())
    for _, end in zip(range(_CUTS_TO_TRY), gaps, strict=False):
        left, right = text[end - _CONTEXT : end], text[end : end + _CONTEXT]
        whole = tokenizer.encode([left + right])[0].tolist()
        for skipped in (0, 1):  # some tokenizers put a space before every text
            if tokenizer.encode([left, right[skipped:]])[0].tolist() == whole:
                return end, end + skipped
    return (last, last) if len(text) >= 64 * CHUNK_CHARACTERS else None


def _parquet(file: Place, raw: IO[bytes], reading: Reading) -> Iterator[Chunk]:
    import pyarrow.parquet

    row, key = 1, reading.text_key
    try:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        if reading.kind != "text":
            for batch in table.iter_batches(_RECORDS_PER_CHUNK):
                lines = [json.dumps(record, ensure_ascii=False, default=str) for record in batch.to_pylist()]
                yield Chunk(file, lines, row, unit="row")
                row += len(lines)
            return
        if key not in (names := table.schema_arrow.names):
            raise InputError(f"{file}: there is no column {key!r}, only {', '.join(map(repr, names))}; {_SET_THE_KEY}")
        for batch in table.iter_batches(_RECORDS_PER_CHUNK, columns=[key]):
            texts = batch.column(0).to_pylist()
            for number, text in enumerate(texts, row):
                if not isinstance(text, str):
                    raise InputError(f"{file}, row {number}: {key!r} is {text!r:.40}, not text; remove the row")
                if len(text) > LONGEST_RECORD and not reading.is_first_edition:
                    raise InputError(f"{file}, row {number}: {_TOO_LONG}")
            yield Chunk(file, texts)
            row += len(texts)
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{file}, row {row}: not valid Parquet ({error}); copy it again, or if it is packed, unpack it"
        ) from None
