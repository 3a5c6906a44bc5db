"""The formats of an export and the engines that run them, with the spec keys that keep a model from each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tiercel.kinds.block import Obstacle
from tiercel.resolving.gguf_pre_tokenizers import UnknownTokenizer, pre_tokenizer_name
from tiercel.resolving.qwen3_5_config import LAYER_TYPES, attention_interval, delta_sizes
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

Format = Literal["auto", "qwen3_5", "modelling-file", "recurrent_gemma", "gguf"]
Target = Literal["qwen3_5", "modelling-file", "recurrent_gemma", "gguf", "sglang"]

# Each engine, with the format that it reads and the target that has its limits.
_ENGINES: dict[str, tuple[Format, Target]] = {
    "stock transformers": ("qwen3_5", "qwen3_5"),
    "transformers with trust_remote_code": ("modelling-file", "modelling-file"),
    "vLLM": ("qwen3_5", "qwen3_5"),
    "SGLang": ("qwen3_5", "sglang"),
    "llama.cpp": ("gguf", "gguf"),
}
_MOST_IN_LLAMA_CPP = 512  # layers, and experts


@dataclass(frozen=True)
class Engine:
    """A program that runs exports, and whether it will run this model's."""

    name: str
    format: Format  # to export for it
    runs: bool
    obstacles: list[Obstacle]


def obstacles(target: Target, model: ModelSpec, moe: MoESpec | None, tokenizer: str | None = None) -> list[Obstacle]:
    """List what keeps a model from a target, with the blocks first.

    `tokenizer` is the text of a tokenizer.json, which only GGUF limits. None is the byte tokenizer, or an unknown one.
    """
    found = {
        "recurrent_gemma": _to_recurrent_gemma(model, moe),
        "modelling-file": _to_modelling_file(model),
        "qwen3_5": _to_qwen3_5(model, moe),
        "sglang": _to_sglang(model, moe),
        "gguf": _to_gguf(model, moe, tokenizer),
    }
    return list(dict.fromkeys(found[target]))


def engines(model: ModelSpec, moe: MoESpec | None, tokenizer: str | None = None) -> list[Engine]:
    """Say for each engine whether it will run the model."""
    listed = []
    for name, (form, target) in _ENGINES.items():
        found = obstacles(target, model, moe, tokenizer)
        if name == "stock transformers" and not obstacles("recurrent_gemma", model, moe):
            form, found = "recurrent_gemma", []
        listed.append(Engine(name, form, not found, found))
    return listed


def _unless(model: ModelSpec, **needed: bool | str) -> Iterator[Obstacle]:
    """Yield an obstacle for each key of `model` that has another value than the given one."""
    for key, value in needed.items():
        if getattr(model, key) != value:
            yield Obstacle(f"model.{key}", f"must be {str(value).lower()}")


def _to_recurrent_gemma(model: ModelSpec, moe: MoESpec | None) -> Iterator[Obstacle]:
    for kind in model.kinds:
        yield from kind.export_obstacles()
    if not model.attends:
        yield Obstacle("model.block_pattern", "must have attention")
    if moe:
        yield Obstacle("moe", "must be null")
    if not model.logits_soft_cap:
        yield Obstacle("model.logits_soft_cap", "must be set")
    yield from _unless(
        model,
        scale_embeddings=True,
        gated_linear_unit=True,
        layernorm_zero_centered_gamma=True,
        activation="gelu",
        linear_bias=True,
        tie_embeddings=True,
        qk_norm=False,
        attention_gate=False,
    )


def _to_modelling_file(model: ModelSpec) -> Iterator[Obstacle]:
    if installed := [kind.name for kind in model.kinds if kind.exported_mixer() is None]:
        yield Obstacle("model.block_pattern", f"must have no installed block, and has {', '.join(installed)}")


def _is_hybrid(model: ModelSpec) -> bool:
    return {kind.name for kind in model.kinds} == LAYER_TYPES.keys()


def _to_qwen3_5(model: ModelSpec, moe: MoESpec | None) -> Iterator[Obstacle]:
    if not _is_hybrid(model):
        yield Obstacle("model.block_pattern", "must give the model gated_delta and global_attention layers, only")
    yield from _unless(
        model,
        qk_norm=True,
        activation="silu",
        gated_linear_unit=True,
        linear_bias=False,
        position_embedding_type="rope",
    )
    if model.logits_soft_cap:
        yield Obstacle("model.logits_soft_cap", "must be null")
    if model.scale_embeddings and model.tie_embeddings:
        yield Obstacle("model.scale_embeddings", "must be false, unless tie_embeddings is")
    if not moe:
        return
    if moe.layer_freq > 1:
        yield Obstacle("moe.layer_freq", "must be 1")
    if moe.has_bias:
        yield Obstacle("moe.load_balancing", "must not be bias")
    if moe.router_topk == 1:
        yield Obstacle("moe.router_topk", "must be at least 2")
    if moe.pre_softmax:
        yield Obstacle("moe.pre_softmax", "must be null or false")


def _to_sglang(model: ModelSpec, moe: MoESpec | None) -> Iterator[Obstacle]:
    yield from _to_qwen3_5(model, moe)
    if _is_hybrid(model) and not attention_interval(model):
        yield Obstacle("model.block_pattern", "must be some gated_delta blocks and then one global_attention")


def _to_gguf(model: ModelSpec, moe: MoESpec | None, tokenizer: str | None) -> Iterator[Obstacle]:
    yield from _to_sglang(model, moe)  # llama.cpp too knows only an interval between the layers with attention
    if not _is_hybrid(model):
        return
    sizes = delta_sizes(model)
    if sizes.key_head_size != sizes.value_head_size:
        yield Obstacle("model.block_options.gated_delta.value_head_size", "must equal key_head_size")
    for key, count in (("model.num_layers", model.num_layers), ("moe.num_experts", moe.num_experts if moe else 0)):
        if count > _MOST_IN_LLAMA_CPP:
            yield Obstacle(key, f"must be at most {_MOST_IN_LLAMA_CPP}")
    try:
        pre_tokenizer_name(tokenizer)
    except UnknownTokenizer as error:
        known = "bytes, or a BPE that splits text as GPT-2, SmolLM2, Qwen or Llama 3 does"
        yield Obstacle("data.tokenizer", f"must be {known} ({error})")
