"""Text, JSONL and Parquet files as a stream of bounded chunks. Parsing is left to whoever tokenizes a chunk."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, NamedTuple

from tiercel.data.tokenizer import Tokenizer
from tiercel.resolving.sources import file_format
from tiercel.spec.errors import InputError
from tiercel.spec.text import encoding_of
from tiercel.stores import File, Place
from tiercel.stores.patience import may_pass

CHUNK_CHARACTERS = 2**16
_CONTEXT = 128  # characters on each side of a cut that are tokenized to try it
_CUTS_TO_TRY = 16


class Chunk(NamedTuple):
    file: Place
    texts: list[str]
    first_line: int | None = None  # if the texts are JSON lines still
    is_open: bool = False  # its only text is a document that goes on in the next chunk
    continues: bool = False  # and the other way round

    def documents(self, text_key: str) -> list[str]:
        if self.first_line is None:
            return self.texts
        lines = (
            (number, line.strip().removeprefix("\ufeff")) for number, line in enumerate(self.texts, self.first_line)
        )
        return [_text_of(line, text_key, self.file, number) for number, line in lines if line]


def _text_of(line: str, key: str, file: Place, number: int) -> str:
    try:
        record = json.loads(line, strict=False)
        if isinstance(record, dict) and isinstance(text := record.get(key), str):
            text.encode()
            return text
    except UnicodeEncodeError:
        fault = "the text has half of a surrogate pair; mend or remove the line"
    except (ValueError, RecursionError) as error:
        fault = f"not valid JSON ({getattr(error, 'msg', error)}); each line must be one whole object"
    else:
        if not isinstance(record, dict):
            fault = f"expected an object with the key {key!r}; write one object on each line"
        elif key in record:
            fault = f"{key!r} is {json.dumps(record[key])[:40]}, not text; mend or remove the line"
        else:
            fault = f"there is no key {key!r}, only {', '.join(map(repr, record))[:200]}; set data.text_key"
    raise InputError(f"{file}, line {number}: {fault}")


def read_chunks(
    stored: File, text_key: str, tokenizer: Tokenizer, advance: Callable[[int], None]
) -> Generator[Chunk, None, None]:
    """`advance` is told how many more bytes of the file are done."""
    file, kind, done = stored.place, file_format(stored.place), 0
    try:
        with stored.open() as raw:
            if kind == "parquet":
                chunks = _parquet(file, raw, text_key)
            else:
                text = _as_text(file, raw)
                chunks = _lines(file, text) if kind == "jsonl" else _pieces(file, text, tokenizer)
            for chunk in chunks:
                yield chunk
                reached = done if raw.closed else max(done, raw.tell())
                advance(reached - done)
                done = reached
    except (OSError, EOFError, lzma.LZMAError, zlib.error, UnicodeDecodeError) as error:
        if may_pass(error):
            raise
        raise InputError(f"{file} cannot be read beyond byte {done} ({error}); copy it again") from None
    advance(stored.size - done)


def _as_text(file: Place, raw: IO[bytes]) -> io.TextIOWrapper:
    suffix = file.suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow

        plain: Any = pyarrow.CompressedInputStream(raw, "zstd")
    else:
        openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
        plain = openers[suffix](raw) if suffix in openers else raw
    buffered = io.BufferedReader(plain)
    # Bad bytes become lone surrogates, so that `_check` can tell their line.
    return io.TextIOWrapper(buffered, encoding_of(buffered.peek(4), str(file)), errors="surrogateescape")


def _check(file: Place, text: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(f"{file}, line {line}: not valid UTF-8; save it as UTF-8, or leave it out") from None


def _lines(file: Place, text: io.TextIOWrapper) -> Iterator[Chunk]:
    line = 1
    while lines := text.readlines(CHUNK_CHARACTERS):
        _check(file, "".join(lines), line)
        yield Chunk(file, lines, line)
        line += len(lines)


def _pieces(file: Place, text: io.TextIOWrapper, tokenizer: Tokenizer) -> Iterator[Chunk]:
    """A text file is one document, of any size."""
    line, pending, continues = 1, "", False
    while block := text.read(CHUNK_CHARACTERS):
        _check(file, block, line)
        line += block.count("\n")
        pending += block
        if len(block) == CHUNK_CHARACTERS and (cut := _safe_cut(pending, tokenizer)):
            yield Chunk(file, [pending[: cut[0]]], is_open=True, continues=continues)
            pending, continues = pending[cut[1] :], True
    yield Chunk(file, [pending], continues=continues)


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


def _parquet(file: Place, raw: IO[bytes], key: str) -> Iterator[Chunk]:
    import pyarrow.parquet

    row = 1
    try:
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        if key not in (names := table.schema_arrow.names):
            raise InputError(
                f"{file}: there is no column {key!r}, only {', '.join(map(repr, names))}; set data.text_key"
            )
        for batch in table.iter_batches(64, columns=[key]):
            texts = batch.column(0).to_pylist()
            for number, text in enumerate(texts, row):
                if not isinstance(text, str):
                    raise InputError(f"{file}, row {number}: {key!r} is {text!r:.40}, not text; remove the row")
            yield Chunk(file, texts)
            row += len(texts)
    except pyarrow.ArrowException as error:
        raise InputError(f"{file}, row {row}: not valid Parquet ({error}); copy it again") from None
