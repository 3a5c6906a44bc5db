"""What a run, an export or a Trainer's checkpoint says of its model, apart from the weights."""

from contextlib import suppress
from typing import Any, NamedTuple

from tiercel.data.chat import ChatTemplate
from tiercel.data.encoding import settled
from tiercel.data.preparation import stored_tokenizer
from tiercel.data.settings import NO_SETTINGS, tokenizer_settings
from tiercel.data.tokenizer import Tokenizer, load_tokenizer, settings_beside
from tiercel.errors import InputError
from tiercel.resolving.pretrained import generation_settings, read_pretrained
from tiercel.runs.folder import RunFolder
from tiercel.spec.data import DataSpec, TextRules
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.storage import Place

_USUAL_SEQ_LENGTH = 2048


class Described(NamedTuple):
    model: ModelSpec
    moe: MoESpec | None
    tokenizer: Tokenizer | None
    rules: TextRules  # settled, if there is a tokenizer
    seq_length: int
    tokenizer_settings: dict[str, Any]
    generation: dict[str, Any]
    data: DataSpec | None = None  # of a run

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("this model came without a tokenizer; name one with --tokenizer")
        return self.tokenizer

    def chat_template(self) -> ChatTemplate:
        if not (found := ChatTemplate.among(self.tokenizer_settings, self.require_tokenizer(), self.rules)):
            raise InputError("this model has no chat template; tune it on chats, with a template in data.chat_template")
        if self.rules.special_tokens == "text":
            raise InputError(
                "this model read special tokens as text; tune it on chats, with data.special_tokens: tokens"
            )
        return found

    def end_of_turn(self) -> int | None:
        """The special token that closes the assistant's turns, where the model has a template that works."""
        with suppress(InputError):
            closing, added = self.chat_template().closing(), self.require_tokenizer().added_tokens()
            return next((token for token, spelt in added.items() if spelt.strip() and closing.endswith(spelt)), None)
        return None

    def end_tokens_in_chats(self) -> list[int]:
        return [token for token in dict.fromkeys([*self.end_tokens, self.end_of_turn()]) if token is not None]

    @property
    def end_tokens(self) -> list[int]:
        """At which generation stops."""
        named = self.generation.get("eos_token_id")
        found = [self.rules.eod_token_id, *(named if isinstance(named, list) else [named])]
        return [token for token in dict.fromkeys(found) if isinstance(token, int)]


def _of_run(run: RunFolder, step: int | None) -> Described:
    spec = (manifest := run.read_manifest()).spec
    spec = spec.at(step or run.checkpoint().step) if spec.phases else spec
    settings, rules = manifest.settings or NO_SETTINGS, TextRules.restore(spec.data.rules)
    kept = tokenizer_settings(settings, spec.data.chat_template), settings["generation"], spec.data
    return Described(spec.model, spec.moe, stored_tokenizer(run), rules, spec.batch.seq_length, *kept)


def _of_pretrained(folder: Place) -> Described:
    found = read_pretrained(folder)
    tokenizer, length = load_tokenizer(found.tokenizer) if found.tokenizer else None, found.seq_length
    kept = settings_beside(folder) if tokenizer else {}, generation_settings(folder)
    return Described(
        found.model, found.moe, tokenizer, TextRules.parse(found.rules), length or _USUAL_SEQ_LENGTH, *kept
    )


def describe(folder: Place, tokenizer_name: str | None = None, step: int | None = None) -> Described:
    found = _of_run(run, step) if (run := RunFolder(folder)).exists() else _of_pretrained(folder)
    if tokenizer_name:
        rules = found.rules.model_copy(update={"eod_token_id": None, "bos_token_id": None})
        tokenizer = load_tokenizer(tokenizer_name)
        if found.tokenizer and (difference := found.tokenizer.first_difference(tokenizer)):
            raise InputError(f"--tokenizer is not the tokenizer of this model: {difference}; leave it out")
        own = (
            {"chat_template": found.tokenizer_settings["chat_template"]}
            if found.data and found.data.chat_template
            else {}
        )
        found = found._replace(tokenizer=tokenizer, rules=rules, tokenizer_settings=tokenizer.settings() | own)
    if not found.tokenizer:
        return found
    if found.tokenizer.vocabulary > (size := found.model.vocabulary):
        raise InputError(f"the tokenizer has {found.tokenizer.vocabulary} ids, and the model {size}; name its own")
    return found._replace(rules=settled(found.rules, found.tokenizer, of_a_model=True))
