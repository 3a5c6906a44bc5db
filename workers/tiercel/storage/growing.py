"""Output that people follow as it grows. A bucket cannot append, so it comes in parts of bounded size."""

from tiercel.storage.place import Place

_PART_BYTES = 2**20


class GrowingFile:
    """One part. Its owner begins the next once it `is_full`, and has flushed this one."""

    def __init__(self, place: Place) -> None:
        self._place, self._content, self._written = place, bytearray(), 0

    @property
    def is_full(self) -> bool:
        return len(self._content) >= _PART_BYTES

    def add(self, content: bytes) -> None:
        self._content += content

    def flush(self) -> None:
        if len(content := bytes(self._content)) > self._written:
            self._place.extend(content, self._written)
            self._written = len(content)
