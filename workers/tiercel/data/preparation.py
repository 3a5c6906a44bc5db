"""What a job does with its data before any worker starts: settle the tokenizer, and find or make the token files."""

from tiercel.data.cache import Progress, Tokenizing, cached_tokens, no_progress, on_this_machine
from tiercel.data.fingerprints import probe
from tiercel.data.token_files import TokenFile
from tiercel.data.tokenizer import JsonTokenizer, Tokenizer, load_tokenizer
from tiercel.data.tokenizing import Encoding
from tiercel.resolving.sources import is_tokenized, source_files, tokenizer_file
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import PreparedData, PreparedSource
from tiercel.spec.data import is_hub_name
from tiercel.spec.errors import InputError, Problem, SpecError, problem
from tiercel.spec.job import JobSpec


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


def find_tokenizer(spec: JobSpec, resumed: RunFolder | None = None) -> Tokenizer | None:
    name = spec.data.tokenizer
    if name is None:
        sources = (*spec.data.sources, *(spec.data.validation or ()))
        return None if all(is_tokenized(source_files(source.path)) for source in sources) else Tokenizer()
    try:
        if resumed and name == (stored := resumed.read_manifest().spec.data).tokenizer and _needs_the_copy(name):
            tokenizer = JsonTokenizer(resumed.tokenizer_file)
            tokenizer.end_of_document = stored.eod_token_id
            return tokenizer
        return load_tokenizer(name)
    except InputError as error:
        raise SpecError([problem("data.tokenizer", str(error))]) from None


def with_tokenizer(spec: JobSpec, tokenizer: Tokenizer | None) -> JobSpec:
    """The spec with the keys that default to the tokenizer's filled in."""
    if not tokenizer:
        return spec
    raw = spec.model_dump()
    end = tokenizer.end_of_document if spec.data.eod_token_id is None else spec.data.eod_token_id
    needed = max(tokenizer.vocabulary, (end or 0) + 1)
    if spec.model.vocab_size and spec.model.vocab_size < needed:
        message = f"the tokenizer's ids need at least {needed}; raise it, or leave it null"
        raise SpecError([problem("model.vocab_size", message)])
    raw["model"]["vocab_size"] = spec.model.vocab_size or needed
    raw["data"].update(tokenizer=spec.data.tokenizer or "bytes", eod_token_id=end)
    return JobSpec.parse(raw)


def text_encoding(tokenizer: Tokenizer | None, end_of_document: int | None, text_key: str) -> Encoding:
    if tokenizer is None or end_of_document is None:
        raise InputError("the tokenizer names no token that ends a document; set data.eod_token_id")
    return Encoding(tokenizer, end_of_document, text_key)


def prepare_data(
    spec: JobSpec,
    tokenizer: Tokenizer | None,
    progress: Progress = no_progress,
    tokenizing: Tokenizing = on_this_machine,
) -> PreparedData:
    """`spec` comes from `with_tokenizer`."""

    def prepare(source: str) -> PreparedSource:
        files = source_files(source)
        if is_tokenized(files):
            indexes = [file.place for file in files]
            fingerprint, opened = probe(list(indexes[0].each(TokenFile.open, indexes)), spec.model.vocabulary)
            tokens = sum(file.size for file in opened)
            return PreparedSource(list(map(str, indexes)), fingerprint, tokens, cached=False, opened=opened)
        encoding = text_encoding(tokenizer, spec.data.eod_token_id, spec.data.text_key)
        return cached_tokens(source, files, encoding, progress, tokenizing)

    prepared: PreparedData = {"sources": [], "validation": []}
    problems = []
    for key, found in prepared.items():
        for index, source in enumerate(getattr(spec.data, key) or ()):
            try:
                found.append(prepare(source.path))
            except InputError as error:
                problems.append(Problem(("data", key, index), str(error)))
    if problems:
        raise SpecError(problems)
    return prepared
