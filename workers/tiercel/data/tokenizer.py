"""Tokenizers: bytes, or a tokenizer.json from a path or the Hugging Face hub. No code comes with that file."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.resolving.sources import tokenizer_file
from tiercel.spec.data import BYTE_END_OF_DOCUMENT, BYTE_VOCABULARY, is_hub_name
from tiercel.spec.errors import InputError
from tiercel.spec.text import read_text
from tiercel.stores import Place, locate

_BYTE_END = "<eod>"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<eod>", "[EOS]", "[SEP]")


class Tokenizer:
    """The byte tokenizer, and what any other has."""

    definition: str | None = None  # the text of its tokenizer.json
    vocabulary = BYTE_VOCABULARY
    end_of_document: int | None = BYTE_END_OF_DOCUMENT
    fingerprint = "bytes"

    def encode(self, texts: Sequence[str]) -> tuple[NDArray[Any], list[int]]:
        """All the texts' tokens end to end, and how many each has."""
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), list(map(len, encoded))

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = (bytes([token]) if token < 256 else b"<eod>" if token == 256 else b"<%d>" % token for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def token(self, number: int) -> str | None:
        return _BYTE_END if number == BYTE_END_OF_DOCUMENT else None


def byte_tokenizer_json() -> str:
    """The byte tokenizer for other programs: with no merges, every character falls back to its bytes."""
    from tokenizers import Tokenizer as Built
    from tokenizers import decoders, models

    built = Built(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    built.add_special_tokens([_BYTE_END])
    return built.to_str()


class JsonTokenizer(Tokenizer):
    def __init__(self, file: Place, sibling: Callable[[str], Place | None] = lambda _: None) -> None:
        self.definition = read_text(file)
        try:
            self.vocabulary = max(self._inner.get_vocab().values()) + 1
            canonical = json.dumps(json.loads(self.definition), sort_keys=True)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(
                f"{file} is not a tokenizer.json ({error}); save one with the tokenizers library"
            ) from None
        self.fingerprint = hashlib.sha256(canonical.encode()).hexdigest()
        self.end_of_document = self._find_end(sibling)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_inner"}

    @cached_property
    def _inner(self) -> Any:
        import tokenizers

        inner = tokenizers.Tokenizer.from_str(self.definition or "")
        # Settings for inference would cut documents short, and dropout would make the tokens random.
        inner.no_truncation()
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        return inner

    def _find_end(self, sibling: Callable[[str], Place | None]) -> int | None:
        keys = {
            "tokenizer_config.json": "eos_token",
            "special_tokens_map.json": "eos_token",
            "config.json": "eos_token_id",
        }
        named = (_setting(sibling(name), key) for name, key in keys.items())
        for token in chain(named, _USUAL_END_TOKENS):
            found = self._inner.token_to_id(token) if isinstance(token, str) else token
            if isinstance(found, int) and 0 <= found < self.vocabulary:
                return found
        return None

    def encode(self, texts: Sequence[str]) -> tuple[NDArray[Any], list[int]]:
        ids = [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = list(map(len, ids))
        return np.fromiter(chain.from_iterable(ids), np.int32, sum(lengths)), lengths

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(list(tokens), skip_special_tokens=False)

    def token(self, number: int) -> str | None:
        return self._inner.id_to_token(number)


def _setting(file: Place | None, key: str) -> Any:
    with suppress(ValueError, AttributeError, KeyError):
        value = json.loads(read_text(file)).get(key) if file and file.exists() else None
        return value["content"] if isinstance(value, dict) else value
    return None


def _from_hub(name: str, file: str) -> Place | None:
    """The hub is asked only for what its cache lacks, as a cluster often cannot reach it."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(name, file), str):
            return locate(cached)
        if cached and file != "tokenizer.json":  # known not to exist
            return None
        return locate(hf_hub_download(name, file))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        if file != "tokenizer.json":
            return None
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"cannot get the tokenizer.json of {name} from Hugging Face ({reason}); check the name and HF_TOKEN, "
            "or give the path of a tokenizer.json"
        ) from None


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is the spec's `data.tokenizer`."""
    if name == "bytes":
        return Tokenizer()
    if is_hub_name(name) and (file := _from_hub(name, "tokenizer.json")):
        return JsonTokenizer(file, partial(_from_hub, name))
    path = tokenizer_file(name)
    return JsonTokenizer(path, lambda sibling: path.parent / sibling)
