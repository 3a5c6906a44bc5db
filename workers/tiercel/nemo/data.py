"""Sources, the validation data and the tokenizer."""

import re
from typing import Any

from tiercel.nemo.conversion import Conversion

_PREFIX, _SPLITS = "model.data.data_prefix", "model.data.splits_string"
_RESETS = ("model.data.reset_position_ids", "model.data.reset_attention_mask")
_IMPLIED = {
    "model.data.data_impl": ("mmap",),
    "model.data.eod_mask_loss": (False,),
    "model.data.shuffle_documents": (True,),
}


def convert_data(nemo: Conversion) -> None:
    for key in (_PREFIX, f"{_PREFIX}.train"):
        if prefix := nemo.take(key):
            nemo.keys["data.sources"] = _sources(prefix)
    nemo.differs(_PREFIX, "the samples come in another order than NeMo's, whatever the seed")
    _convert_validation(nemo)
    nemo.keys["data.reset_at_documents"] = resets = any(nemo.peek(key) for key in _RESETS)
    if resets:
        nemo.differs("data.reset_at_documents", "resets positions, attention and the recurrent state; NeMo's runs on")
    nemo.imply({**_IMPLIED, **dict.fromkeys(_RESETS, (resets,))})
    if nemo.peek("model.tokenizer.type") and nemo.take_if("model.tokenizer.library", "huggingface"):
        nemo.keys["data.tokenizer"] = nemo.take("model.tokenizer.type")


def _sources(prefix: Any) -> list[Any]:
    """NeMo's list is paths, or weights and paths in turn."""
    items = prefix if isinstance(prefix, list) else [prefix]
    try:
        return [{"path": path, "weight": float(weight)} for weight, path in zip(items[::2], items[1::2], strict=True)]
    except (ValueError, TypeError):
        return items


def _convert_validation(nemo: Conversion) -> None:
    if prefix := nemo.take(f"{_PREFIX}.validation"):
        sources = _sources(prefix)
        weights = [source["weight"] for source in sources if isinstance(source, dict)]
        nemo.keys["data.validation"] = [source["path"] for source in sources] if weights else sources
        nemo.take(_SPLITS)  # NeMo does not read it beside separate lists
        if len(weights) > 1:
            nemo.differs(f"{_PREFIX}.validation", f"the weights {weights} are dropped; sources count by their size")
    elif splits := nemo.take(_SPLITS):
        trained, *held_out = (float(share) for share in re.split("[,/]", str(splits)))
        nemo.keys["data.validation_fraction"] = float(f"{sum(held_out) / (trained + sum(held_out)):.6g}")
        if not any(held_out[:1]):
            nemo.keys["train.val_every"] = 0
        elif any(held_out[1:]):
            nemo.differs(_SPLITS, "the validation and test shares are held out together, and both are validated on")
    elif nemo.is_unset(_SPLITS):
        nemo.differs(_SPLITS, "unset; Tiercel holds out 1% of each source unless data.validation_fraction is set")
