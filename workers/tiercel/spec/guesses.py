"""What an unknown key may have meant. No guess is better than a wrong one."""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher

from pydantic.fields import FieldInfo

_MOST_GUESSES = 3
_LONGEST_KEY = 64
# Besides the names that follow "Elsewhere:" in a key's description.
_OTHER_NAMES = {
    "train": "training",
    "data": "dataset datasets",
    "parallel": "parallelism",
    "model.num_layers": "n_layer n_layers num_hidden_layers depth",
    "model.hidden_size": "d_model n_embd width",
    "model.num_attention_heads": "heads n_head n_heads",
    "model.num_query_groups": "num_key_value_heads num_kv_heads",
    "batch.seq_length": "sequence_length context_length max_seq_len",
    "batch.global_batch_size": "batch_size",
    "data.sources": "path paths files",
    "precision.mode": "fp16 bf16 dtype",
    "optimizer.lr": "learning_rate max_lr peak_lr",
    "optimizer.decay": "schedule scheduler lr_schedule lr_scheduler",
    "optimizer.eps": "epsilon",
    "optimizer.clip_grad": "grad_clip max_grad_norm",
    "train.max_steps": "steps num_steps total_steps max_iters",
    "train.val_every": "eval_every val_check_interval",
    "train.checkpoint_every": "save_every",
    "workers.count": "num_workers gpus num_gpus",
}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _other_names(key: str, field: FieldInfo) -> list[str]:
    elsewhere = (field.description or "").partition("Elsewhere:")[2]
    return [*re.findall(r"`([-\w]+)`", elsewhere), *_OTHER_NAMES.get(key, "").split()]


def _is_misspelt(written: list[str], meant: list[str]) -> bool:
    """Word by word, because min_tokens is close to max_tokens only as a whole."""
    least = 0.8 if len(meant) == 1 else 0.75
    return len(written) == len(meant) and all(
        sorted(a) == sorted(b) or (len(a) > 2 and b.startswith(a)) or SequenceMatcher(None, a, b).ratio() >= least
        for a, b in zip(written, meant, strict=True)
    )


def _is_part(written: list[str], meant: list[str]) -> bool:
    return set(written) <= set(meant) and 2 * len(written) >= len(meant)


def _candidates(section: str, written: list[str], fields: Mapping[str, FieldInfo]) -> Iterator[list[str]]:
    """From the surest to the least sure."""
    words = {key: _words(key.rpartition(".")[2]) for key in fields}
    here, letters = [key for key in fields if key.rpartition(".")[0] == section], "".join(written)
    same = [key for key in fields if letters in ("".join(words[key]), "".join(_words(key)))]
    renamed = [key for key in fields if written in map(_words, _other_names(key, fields[key]))]
    yield [key for key in same if key in here]
    yield [key for key in renamed if key in here]
    yield same
    yield [key for key in here if _is_misspelt(written, words[key])]
    yield [key for key in here if _is_part(written, words[key])]
    if len(written) > 1 or not section:  # what one word means depends on its section
        yield renamed
    if len(written) > 1:
        yield [key for key in fields if _is_misspelt(written, words[key])]


def unknown_key(section: str, name: str, fields: Mapping[str, FieldInfo]) -> str:
    """The message. `section` and the keys of `fields` are dotted."""
    fields = {key: field for key, field in fields.items() if not field.exclude}
    if not section and "." in name and name in fields:
        parent, _, last = name.rpartition(".")
        return f"unknown key; only an override is written with dots, so put {last} under {parent}"
    written = _words(name) if len(name) <= _LONGEST_KEY else []
    guesses = next(filter(None, _candidates(section, written, fields)), []) if written else []
    if 0 < len(guesses) <= _MOST_GUESSES:
        return f"unknown key; did you mean {' or '.join(_seen_from(section, key) for key in guesses)}?"
    here = (_seen_from(section, key) for key in fields if key.rpartition(".")[0] == section)
    return f"unknown key; the keys here are: {', '.join(here)}"


def _seen_from(section: str, key: str) -> str:
    parent, _, last = key.rpartition(".")
    return last if parent == section else key if parent else f"{key} at the top level"
