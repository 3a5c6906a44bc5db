"""What a job does with its data before any worker starts: settle the tokenizer, and find or make the token files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType

from tiercel.data.cache import Progress, Tokenizing, cached_tokens, no_progress, on_this_machine
from tiercel.data.encoding import settled
from tiercel.data.fingerprints import has_same_tokens, probe
from tiercel.data.packing import packed
from tiercel.data.settings import Settings, encoding_of
from tiercel.data.token_files import TokenFile
from tiercel.data.tokenizer import JsonTokenizer, Tokenizer, load_tokenizer
from tiercel.resolving.overlaps import leaks
from tiercel.resolving.sources import Lister, Listing, Missing, is_tokenized, list_source, source_files, tokenizer_file
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Packing, PreparedData, PreparedSource
from tiercel.spec.data import EDITION, is_hub_name
from tiercel.spec.errors import InputError, KeyPath, Problem, SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import ROLES, Listed, data_by_phase, listed_sources

_NAMED_FILES = 5  # of each sort that is left out


def stored_tokenizer(folder: RunFolder) -> Tokenizer | None:
    """The one that the run began with. A run on .bin files may have none."""
    name = folder.read_manifest().spec.data.tokenizer
    return None if name is None else Tokenizer() if name == "bytes" else JsonTokenizer(folder.tokenizer_file)


def _needs_the_copy(name: str) -> bool:
    """A file may have gone with its model's folder, and the hub's may have moved on or be out of reach."""
    try:
        return name != "bytes" and (is_hub_name(name) or not tokenizer_file(name))
    except InputError:
        return True


def _has_text(spec: JobSpec) -> bool:
    for each in (each for role in ROLES for each in listed_sources(spec, role)):
        with suppress(InputError):  # a past phase's may be gone
            if not is_tokenized(source_files(*each.key)):
                return True
    return False


def find_tokenizer(spec: JobSpec, resumed: RunFolder | None = None) -> Tokenizer | None:
    name, stored = spec.data.tokenizer, resumed.read_manifest().spec.data if resumed else None
    if name is None:
        begun = spec.model_copy(update={"data": spec.data.as_in(stored)}) if stored else spec
        return Tokenizer() if (stored and stored.tokenizer == "bytes") or _has_text(begun) else None
    try:
        if resumed and stored and name == stored.tokenizer and _needs_the_copy(name):
            return JsonTokenizer(resumed.tokenizer_file)
        return load_tokenizer(name)
    except InputError as error:
        raise SpecError([problem("data.tokenizer", str(error))]) from None


def with_tokenizer(spec: JobSpec, tokenizer: Tokenizer | None, begun: JobSpec | None = None) -> JobSpec:
    """The spec with the keys filled in that default to the tokenizer's, or to those of the run that it goes on with."""
    raw, data = spec.model_dump(), spec.data.as_in(begun.data) if begun else spec.data
    if tokenizer:
        data = settled(data, tokenizer, of_a_model=bool(spec.model.init_from))
        needed = max(tokenizer.vocabulary, (data.eod_token_id or 0) + 1, (data.bos_token_id or 0) + 1)
        if spec.model.vocab_size and spec.model.vocab_size < needed:
            cure = "name its own tokenizer" if spec.model.init_from else "raise it, or leave it null"
            raise SpecError([problem("model.vocab_size", f"the tokenizer's ids need at least {needed}; {cure}")])
        raw["model"]["vocab_size"] = spec.model.vocab_size or needed
        raw["data"]["tokenizer"] = data.tokenizer or "bytes"
    raw["data"] |= {**data.rules, "edition": data.edition or EDITION}
    return JobSpec.parse(raw)


def left_out_notes(source: str, listing: Listing) -> Iterator[str]:
    for what in dict.fromkeys(listing.left_out.values()):
        names = sorted(str(file).removeprefix(f"{source}/") for file, its in listing.left_out.items() if its == what)
        more = f" and {len(names) - _NAMED_FILES:,} more" * (len(names) > _NAMED_FILES)
        yield f"{source} is read without {', '.join(names[:_NAMED_FILES])}{more} ({what})."


def _listings(sources: Iterable[Listed], lister: Lister) -> Iterator[tuple[str, Listing]]:
    for each in sources:
        with suppress(Missing):  # a plan may come before its corpus
            yield each.source.path, lister(*each.key)


def source_warnings(spec: JobSpec, step: int = 0, lister: Lister = list_source) -> list[str]:
    """Files that are left out, and text that is both trained on and held out, in the phases after that step."""
    course = spec.course
    first = course.at(step + 1).place
    trained, validated = (
        list(_listings((each for each in listed_sources(spec, role) if each.places[-1] >= first), lister))
        for role in ROLES
    )
    notes = [note for source, listing in (*trained, *validated) for note in left_out_notes(source, listing)]
    files = ([(source, listing.files) for source, listing in each] for each in (trained, validated))
    return [*notes, *leaks(*files, holds_out=course.held_out_fraction > 0)]


def too_long_note(source: str, seq_length: int, packing: Packing, *, is_estimate: bool = False) -> str:
    return (
        f"{'About ' * is_estimate}{packing.too_long:,} of the {packing.records:,} records of {source} have more than "
        f"{seq_length:,} + 1 tokens, and are left out."
    )


def records_left_out(spec: JobSpec, data: PreparedData, step: int = 0) -> Iterator[str]:
    """Warnings, for the phases after that step."""
    lengths = {phase.spec.batch.seq_length for phase in spec.course.phases if phase.last_step > step}
    for role in ROLES:
        for each, prepared in zip(listed_sources(spec, role), data[role], strict=True):
            packings = (prepared.packings or {}).items()
            yield from (too_long_note(each.source.path, n, own) for n, own in packings if own.too_long and n in lengths)


def packed_lengths(spec: JobSpec, source: Listed) -> tuple[list[int], float]:
    """Those at which a source of records is needed, and the share of it that is held out."""
    course = spec.course
    lengths = dict.fromkeys(course.phases[place].spec.batch.seq_length for place in source.places)
    return list(lengths), course.held_out_fraction if source.role == "sources" else 0.0


def prepare_source(
    spec: JobSpec,
    source: Listed,
    tokenizer: Tokenizer | None,
    settings: Settings | None,
    progress: Progress = no_progress,
    tokenizing: Tokenizing = on_this_machine,
) -> PreparedSource:
    path, reading = source.key
    if is_tokenized(files := source_files(path, reading)):
        indexes = [file.place for file in files]
        fingerprint, opened = probe(list(indexes[0].each(TokenFile.open, indexes)), spec.model.vocabulary)
        tokens = sum(file.size for file in opened)
        return PreparedSource(list(map(str, indexes)), fingerprint, tokens, cached=False, opened=opened)
    prepared = cached_tokens(path, files, encoding_of(spec, reading, tokenizer, settings), progress, tokenizing)
    if reading.kind == "text":
        return prepared
    lengths, held_out = packed_lengths(spec, source)
    return prepared._replace(packings={length: packed(path, prepared, length, held_out) for length in lengths})


def prepare_data(
    spec: JobSpec,
    tokenizer: Tokenizer | None,
    progress: Progress = no_progress,
    tokenizing: Tokenizing = on_this_machine,
    *,
    settings: Settings | None = None,
    past: Mapping[KeyPath, PreparedSource] = MappingProxyType({}),
) -> PreparedData:
    """`spec` comes from `with_tokenizer`. The sources in `past` are not read."""
    prepared: PreparedData = {role: [] for role in ROLES}
    problems = []
    for role in ROLES:
        for each in listed_sources(spec, role):
            try:
                found = past.get(each.path) or prepare_source(spec, each, tokenizer, settings, progress, tokenizing)
            except InputError as error:
                problems.append(Problem(each.path, str(error)))
            else:
                prepared[role].append(found)
    if problems:
        raise SpecError(problems)
    first_phase = len(data_by_phase(spec)[0].sources)
    return prepared | {"sources": _recognized(prepared["sources"], first_phase)}


def _recognized(sources: list[PreparedSource], first_phase: int) -> list[PreparedSource]:
    """A later phase's source may have an earlier one's tokens, cut into other files."""
    found = sources[:first_phase]
    for source in sources[first_phase:]:
        twin = None if source.same_as else next((each for each in found if has_same_tokens(each, source)), None)
        found.append(source._replace(same_as=twin.content) if twin else source)
    return found
