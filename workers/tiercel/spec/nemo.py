"""A NeMo Griffin config as a job spec."""

import re
from collections.abc import Iterator
from typing import Any

from tiercel.spec.documents import merge_overrides
from tiercel.spec.errors import InputError

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_LONGEST_CHAIN = 16

_SAME_NAME = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "vocab_size"),
    *("position_embedding_type", "rotary_percentage", "rotary_base", "logits_soft_cap", "gated_linear_unit"),
    *("layernorm_zero_centered_gamma", "activations_checkpoint_recurrent"),
)
_RENAMED = {
    "name": "name",
    "model.seed": "seed",
    **{f"model.{key}": f"model.{key}" for key in _SAME_NAME},
    "model.encoder_seq_length": "batch.seq_length",
    **{f"model.{key}": f"batch.{key}" for key in ("micro_batch_size", "global_batch_size", "rampup_batch_size")},
    "model.data.dataloader_type": "batch.dataloader_type",
    "model.tensor_model_parallel_size": "parallel.tensor",
    "model.pipeline_model_parallel_size": "parallel.pipeline",
    "model.sequence_parallel": "parallel.sequence",
    **{f"model.optim.{key}": f"optimizer.{key}" for key in ("lr", "weight_decay", "betas", "eps")},
    **{f"model.optim.sched.{key}": f"optimizer.{key}" for key in ("warmup_steps", "min_lr")},
    "trainer.gradient_clip_val": "optimizer.clip_grad",
    "trainer.precision": "precision",
    "trainer.max_steps": "train.max_steps",
}
# Values that ask for what Tiercel does anyway.
_IMPLIED = {
    "model.normalization": ("RMSNorm", "rmsnorm"),
    "model.layernorm_epsilon": (1e-6,),
    **dict.fromkeys(("model.attention_dropout", "model.hidden_dropout"), (0,)),
    **dict.fromkeys(("model.rotary_interleaved", "model.data.eod_mask_loss"), (False,)),
    "model.data.data_impl": ("mmap",),
    "model.optim.name": ("fused_adam", "distributed_fused_adam", "mcore_distributed_optim", "adamw"),
    "model.optim.sched.name": ("CosineAnnealing",),
    "trainer.accumulate_grad_batches": (1,),
}
# The conversion computes with these.
_COUNTS = (
    *("model.hidden_size", "model.num_attention_heads", "model.global_batch_size", "trainer.max_steps"),
    *("trainer.num_nodes", "model.optim.sched.warmup_steps", "model.optim.sched.constant_steps"),
)
_WHY = {
    "model.init_method_std": "Tiercel initialises as the Griffin paper does",
    "model.make_vocab_size_divisible_by": "Tiercel pads the vocabulary itself, and padding never affects the loss",
    "model.apply_query_key_layer_scaling": "attention scores are normalised in fp32, which needs no such scaling",
    "model.megatron_amp_O2": "mixed modes always keep fp32 master weights",
    "model.kv_channels": "a head's size is always hidden_size / num_attention_heads",
    "model.data.splits_string": "the validation and test shares are held out together, and both are validated on",
}


def _flattened(section: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _resolved(key: str, value: Any, values: dict[str, Any], depth: int = 0) -> Any:
    """Hydra's references. One that leads nowhere, or calls a function, stays as it is."""

    def target(found: re.Match[str]) -> Any:
        name = ".".join([*key.split(".")[: -len(found[1])], found[2]]) if found[1] else found[2]
        return (
            _resolved(name, values[name], values, depth + 1) if name in values and depth < _LONGEST_CHAIN else found[0]
        )

    if isinstance(value, list):
        return [_resolved(key, item, values, depth) for item in value]
    if not isinstance(value, str):
        return value
    whole = _REFERENCE.fullmatch(value)
    return target(whole) if whole else _REFERENCE.sub(lambda found: str(target(found)), value)


def _sources(prefix: Any) -> list[Any]:
    """NeMo's list is paths, or weights and paths in turn."""
    items = prefix if isinstance(prefix, list) else [prefix]
    try:
        return [{"path": path, "weight": float(weight)} for weight, path in zip(items[::2], items[1::2], strict=True)]
    except (ValueError, TypeError):
        return items


class NemoConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        values = {key: value for key, value in _flattened(config) if value is not None}
        resolved = {key: _resolved(key, value, values) for key, value in values.items()}
        self._unusable = {key: value for key, value in resolved.items() if value == "???" or "${" in str(value)}
        self._left = {key: value for key, value in resolved.items() if key not in self._unusable}
        self._all, self._keys = dict(self._left), dict[str, Any]()
        if "model.hidden_size" not in self._left:
            raise InputError("this is not a NeMo Griffin config: it has no model.hidden_size")
        for key in _COUNTS:
            if not isinstance(value := self._left.get(key, 0), int | float):
                raise InputError(f"{key} is {value!r} in this config; write a number, without quotes")
        self._keys.update({ours: self._left.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in self._left})
        try:
            self._convert_model()
            self._convert_data()
            self._convert_run()
        except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
            raise InputError(
                f"a value has a type that NeMo would not take either ({error}); check the config"
            ) from None

    def _take_if(self, key: str, *accepted: object) -> bool:
        """The key is carried over if it has one of these values."""
        if self._left.get(key, object()) in accepted:
            del self._left[key]
            return True
        return False

    def _convert_model(self) -> None:
        if (window := self._left.get("model.window_size")) and not window[1]:
            self._keys["model.window_size"] = self._left.pop("model.window_size")[0]
        if self._take_if("model.activations_checkpoint_granularity", "full"):
            self._keys.update({"model.recompute_granularity": "full", "model.activations_checkpoint_recurrent": False})
        self._take_if(
            "model.kv_channels", self._all["model.hidden_size"] // self._all.get("model.num_attention_heads", 1)
        )
        for key, accepted in _IMPLIED.items():
            self._take_if(key, *accepted)

    def _convert_data(self) -> None:
        for theirs, ours in (("", "sources"), (".train", "sources"), (".validation", "validation")):
            if prefix := self._left.pop(f"model.data.data_prefix{theirs}", None):
                found = _sources(prefix)
                self._keys[f"data.{ours}"] = (
                    found if ours == "sources" else [s["path"] if isinstance(s, dict) else s for s in found]
                )
        if "data.validation" not in self._keys and (splits := self._left.get("model.data.splits_string")):
            trained, *held_out = (float(share) for share in re.split("[,/]", str(splits)))
            self._keys["data.validation_fraction"] = round(sum(held_out) / (trained + sum(held_out)), 6)
            if not any(held_out[1:]):
                del self._left["model.data.splits_string"]
        resets = [f"model.data.reset_{what}" for what in ("position_ids", "attention_mask")]
        self._keys["data.reset_at_documents"] = wanted = any(self._all.get(key) for key in resets)
        for key in resets:
            self._take_if(key, wanted)
        self._take_if("model.data.seq_length", self._keys.get("batch.seq_length"))
        if "model.tokenizer.type" in self._left and self._take_if("model.tokenizer.library", "huggingface"):
            self._keys["data.tokenizer"] = self._left.pop("model.tokenizer.type")

    def _convert_run(self) -> None:
        keys, left = self._keys, self._left
        decay_ends = keys.get("train.max_steps", 0) - left.get("model.optim.sched.constant_steps", 0)
        if "model.optim.sched.constant_steps" in left and decay_ends > keys.get("optimizer.warmup_steps", 0):
            keys["optimizer.lr_decay_steps"] = decay_ends
            del left["model.optim.sched.constant_steps"]
        if isinstance(left.get("trainer.val_check_interval"), int):  # a float is a share of an epoch
            keys["train.val_every"] = left.pop("trainer.val_check_interval")
        if isinstance(batches := left.get("trainer.limit_val_batches"), int) and "batch.global_batch_size" in keys:
            del left["trainer.limit_val_batches"]
            keys.update(
                {"train.val_samples": batches * keys["batch.global_batch_size"]} if batches else {"train.val_every": 0}
            )
        if isinstance(devices := left.get("trainer.devices"), int) and devices > 0:
            keys["workers.count"] = left.pop("trainer.devices") * left.pop("trainer.num_nodes", 1)
        if self._take_if("trainer.accelerator", "gpu", "cpu", "auto"):
            keys["workers.accelerator"] = self._all["trainer.accelerator"]

    def spec(self) -> dict[str, Any]:
        document: dict[str, Any] = {}
        merge_overrides(document, self._keys, replace=True)
        return document

    def left_behind(self) -> list[str]:
        """Each key that is set and was not carried over, with its value and the reason."""
        reasons = dict.fromkeys(self._unusable, "it has no value that can be worked out") | _WHY
        left = self._left | self._unusable
        return [f"{key}: {value!r} ({reasons.get(key, 'Tiercel has no such setting')})" for key, value in left.items()]
