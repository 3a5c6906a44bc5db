"""An export's tokenizer and settings, so that transformers makes the ids that the model was trained on."""

from typing import Any

from tokenizers import processors

from tiercel.data.chat import named_tokens
from tiercel.data.encoding import tokenizer_for_rules
from tiercel.inference.described import Described


def definition(described: Described) -> str:
    """The tokenizer.json, with the beginning token as its only template."""
    tokenizer = tokenizer_for_rules(described.rules, described.require_tokenizer())
    built, opening = tokenizer.build(), described.rules.opening_token
    special = [] if opening is None else [{"id": "opening", "ids": [opening], "tokens": [_spelt(described, opening)]}]
    single, second = ([*(["opening"] if special else []), text] for text in ("$A", "$B"))
    built.post_processor = processors.TemplateProcessing(single, [*single, *second], special)
    return built.to_str()


def _spelt(described: Described, token: int) -> str:
    return described.require_tokenizer().token(token) or f"<{token}>"


def tokenizer_config(described: Described) -> dict[str, Any]:
    """transformers makes a special token of whatever this names, so it names only those that are."""
    tokenizer, rules = described.require_tokenizer(), described.rules
    added, config = tokenizer.added_tokens(), dict[str, Any]()
    for key, value in described.tokenizer_settings.items():
        if key.endswith("_special_tokens"):
            config[key] = [token for token in value if token in added.values()] if isinstance(value, list) else []
        elif not key.endswith("_token"):
            config[key] = value
    config |= named_tokens(tokenizer, rules, described.tokenizer_settings)
    reads_spellings = tokenizer_for_rules(rules, tokenizer).reads_special_tokens or described.end_of_turn() is not None
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "padding_side": "left",
        **({"pad_token": config["eos_token"]} if "eos_token" in config else {}),
        **config,
        "split_special_tokens": not reads_spellings,
    }


def special_ids(described: Described) -> dict[str, Any]:
    """Without a beginning token, a text begins where another has ended."""
    rules, ends, came_with = described.rules, described.end_tokens_in_chats(), described.generation
    opening = came_with.get("bos_token_id", rules.eod_token_id) if rules.opening_token is None else rules.opening_token
    padding = {"pad_token_id": came_with["pad_token_id"]} if "pad_token_id" in came_with else {}
    return {"bos_token_id": opening, "eos_token_id": ends if len(ends) > 1 else rules.eod_token_id, **padding}
