"""What came with a run's tokenizer and model, and its chat templates. The run keeps them, and exports carry them."""

from contextlib import suppress
from typing import Any

from tiercel.data.chat import ChatTemplate
from tiercel.data.encoding import Encoding
from tiercel.data.tokenizer import Tokenizer, settings_beside
from tiercel.errors import InputError, SpecError, problem
from tiercel.resolving.pretrained import generation_settings, model_folder
from tiercel.spec.data import Reading
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import data_by_phase
from tiercel.spec.text import read_text
from tiercel.storage import locate

# `tokenizer` and `generation` have the keys of transformers' two files, and `templates` a text for each path.
Settings = dict[str, Any]
NO_SETTINGS: Settings = {"tokenizer": {}, "generation": {}}  # as the first release kept


def first_settings(spec: JobSpec, tokenizer: Tokenizer | None) -> Settings:
    own, generation = tokenizer.settings() if tokenizer else {}, {}
    if spec.model.init_from:
        generation = generation_settings(folder := model_folder(spec.model.init_from, with_weights=False))
        own = settings_beside(folder) if spec.data.tokenizer == "bytes" else own
    else:
        own.pop("model_max_length", None)  # it was another model's
    return with_templates(spec, {"tokenizer": own, "generation": generation})


def with_templates(spec: JobSpec, kept: Settings | None) -> Settings:
    """With those that the spec has newly named. A file that the run knows may be gone."""
    known, templates = (kept := kept or NO_SETTINGS).get("templates", {}), {}
    for path in filter(None, (data.chat_template for data in data_by_phase(spec))):
        with suppress(*[InputError] * (path in known)):
            templates[path] = read_text(locate(path))
        if path in known and templates.get(path, known[path]) != known[path]:
            cure = "restore it, and name the new one by another path, in a branch or with --amend"
            raise SpecError([problem("data.chat_template", f"{path} has changed since the run began; {cure}")])
    return kept | {"templates": known | templates} if templates else kept


def tokenizer_settings(settings: Settings, template: str | None) -> dict[str, Any]:
    """`template` is `data.chat_template`."""
    own = settings.get("templates", {}).get(template)
    return settings["tokenizer"] | ({} if own is None else {"chat_template": own})


def encoding_of(spec: JobSpec, reading: Reading, tokenizer: Tokenizer | None, kept: Settings | None) -> Encoding:
    """`kept` is None for a run that has not begun."""
    template = None
    if tokenizer and reading.kind == "chat":
        settings = tokenizer_settings(kept or first_settings(spec, tokenizer), reading.template)
        template = ChatTemplate.among(settings, tokenizer, spec.data)
    return Encoding.of(tokenizer, spec.data, reading, template)
