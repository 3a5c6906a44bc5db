"""Each source that a job names in any of its phases."""

from typing import Literal, NamedTuple

from tiercel.errors import KeyPath
from tiercel.spec.data import DataSpec, Reading, Source
from tiercel.spec.job import JobSpec
from tiercel.spec.phases import overlaid

Role = Literal["sources", "validation"]
ROLES: tuple[Role, ...] = ("sources", "validation")
SourceKey = tuple[str, Reading]


class Listed(NamedTuple):
    source: Source
    role: Role
    data: DataSpec  # of the first phase that has it
    path: KeyPath  # in the spec
    places: list[int]  # of the phases that have it

    @property
    def key(self) -> SourceKey:
        return key_of(self.source, self.data)


def key_of(source: Source, data: DataSpec) -> SourceKey:
    return source.path, data.reading(source)


def data_by_phase(spec: JobSpec) -> list[DataSpec]:
    """It reads no other section, so it serves a spec in which those are broken."""
    return [overlaid(spec.data, entry.data) for entry in getattr(spec, "phases", ())] or [spec.data]


def listed_sources(spec: JobSpec, role: Role) -> list[Listed]:
    """The first phase's list as it is, and then what each later one adds. A manifest stores them in this order."""
    found: list[Listed] = []
    places: dict[tuple[object, ...], list[int]] = {}
    for place, data in enumerate(data_by_phase(spec)):
        is_own = getattr(spec, "phases", ()) and role in spec.phases[place].data
        for index, source in enumerate(getattr(data, role) or ()):
            key_by_kind = {"text": "text_key", "chat": "chat_template"}.get(source.kind, "")
            read_by = source.text_key or getattr(data, key_by_kind, None)
            key = source.path, source.include, source.format, source.kind, read_by
            if not place or key not in places:
                path = (*(("phases", place) if is_own else ()), "data", role, index)
                found.append(Listed(source, role, data, path, places.setdefault(key, [])))
            places[key].append(place)
    return found
