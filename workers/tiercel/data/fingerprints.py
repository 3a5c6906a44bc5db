"""Whether a source still has the tokens that a run began with. Fingerprints are part of the run folder's format."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tiercel.data.token_files import Probes, TokenFile, TokenWriter
from tiercel.errors import InputError
from tiercel.runs.manifest import PreparedSource
from tiercel.storage import File, locate
from tiercel.storage.scratch import scratch_folder

_READ_WHOLE_UP_TO = 2**30  # bytes of a source
_PROBES, _PROBE_BYTES = 4096, 2**14  # of a larger one
_BY_FILE = "files:"
_TOKENS_AT_ONCE = 2**22


def _bytes(files: Sequence[TokenFile]) -> int:
    return sum(file.bin.size + file.index.size for file in files if file.size)


def is_read_whole(files: Sequence[TokenFile]) -> bool:
    return _bytes(files) <= _READ_WHOLE_UP_TO


def probe(files: Sequence[TokenFile], vocabulary: int | None) -> tuple[str, list[TokenFile]]:
    """A fingerprint of all of a small source, or of evenly spread probes of a large one; and the files with their
    own. With a vocabulary, the ids that it reads are checked on the way."""
    filled = [file for file in files if file.size]
    plan = Probes(2**22, 2**22) if is_read_whole(files) else Probes(_PROBE_BYTES, _bytes(files) // _PROBES // 8 * 8)

    def read(request: tuple[TokenFile, File, tuple[int, int]]) -> tuple[TokenFile, bytes]:
        file, half, (start, stop) = request
        content = file.read_bytes(half, start, stop)
        if half is file.bin and vocabulary:
            file.check_ids(np.frombuffer(content, file.dtype), start // file.dtype.itemsize, vocabulary)
        return file, content

    whole, own = hashlib.sha256(), {file: hashlib.sha256() for file in files}
    requests = ((file, half, span) for file in filled for half in (file.bin, file.index) for span in plan.spans(half))
    for file, content in files[0].bin.place.each(read, requests):
        whole.update(content)
        own[file].update(content)
    return whole.hexdigest(), [replace(file, probes=plan._replace(digest=own[file].hexdigest())) for file in files]


def of_text(digests: Iterable[str]) -> str:
    """From the digest of each file's tokens, so that no one machine has to read them all."""
    return _BY_FILE + hashlib.sha256(json.dumps(list(digests)).encode()).hexdigest()


def _as_one_pair(source: PreparedSource) -> str:
    if not source.fingerprint.startswith(_BY_FILE):
        return source.fingerprint
    files = source.opened or [TokenFile.open(locate(index)) for index in source.indexes]
    with scratch_folder() as scratch, TokenWriter(scratch / "all.idx", files[0].dtype, keeps_tokens=False) as writer:
        for file in files:
            for start in range(0, file.size, _TOKENS_AT_ONCE):
                stop = min(start + _TOKENS_AT_ONCE, file.size)
                last = file.document_at(stop) if stop < file.size else file.documents
                ends = [file.document_start(after) for after in range(file.document_at(start) + 1, last + 1)]
                writer.write(file.read(start, stop), np.array(ends, np.int64) - start)
        return writer.finish()


def has_same_tokens(before: PreparedSource, now: PreparedSource) -> bool:
    """Also when the text has been cut into other files, or one of the two is a single pair."""
    if before.fingerprint == now.fingerprint:
        return before.digest == now.digest or not (before.digest and now.digest)
    if before.tokens != now.tokens:
        return False
    try:
        return _as_one_pair(before) == _as_one_pair(now)
    except InputError:  # the earlier tokens have left the cache
        return False
