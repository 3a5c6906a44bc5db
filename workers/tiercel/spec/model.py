"""The `model` section, and the sizes that follow from it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError

from tiercel.spec.errors import Problem, problem
from tiercel.spec.presets import PRESETS
from tiercel.spec.section import Count, Flag, NonNegative, Number, PathText, Positive, Section, Size, rule

BlockKind = Literal["recurrent", "attention"]
CONVOLUTION_TAPS = 4
NORM_EPSILON = 1e-6


def _known_preset(name: str) -> str:
    if name not in PRESETS:
        raise PydanticCustomError("preset", "unknown preset; choose from: {all}", {"all": ", ".join(PRESETS)})
    return name


class ModelSpec(Section):
    preset: Annotated[str, AfterValidator(_known_preset)] | None = None
    """Gives the keys that are left out."""
    init_from: PathText | None = None
    """The same, with weights: a RecurrentGemma folder or hub name, or an export.
    Elsewhere: `--pretrained-checkpoint`."""
    num_layers: Annotated[Count, Field(le=4096)]
    """The depth."""
    hidden_size: Size
    """The width."""
    num_attention_heads: Size
    """Query heads."""
    ffn_hidden_size: Size | None = None
    """The MLP's inner width. Null: 3 times `hidden_size`."""
    recurrent_width: Size | None = None
    """The RG-LRU's width. Null: `hidden_size`."""
    num_gate_blocks: Size | None = None
    """Blocks of the RG-LRU's block-diagonal gates. Null: `num_attention_heads`."""
    num_query_groups: Size = 1
    """Key-value heads."""
    window_size: NonNegative = 1024
    """Earlier keys that a query sees, besides itself. Elsewhere: NeMo `window_size[0]`."""
    block_pattern: Annotated[tuple[BlockKind, ...], Field(min_length=1)] = (
        "recurrent",
        "recurrent",
        "attention",
    )
    """Repeats through the layers; `[recurrent]` is Hawk."""
    vocab_size: Size | None = None
    """Null: the tokenizer's."""
    position_embedding_type: Literal["rope", "none"] = "rope"
    """Or `none`."""
    rotary_percentage: Annotated[Positive, Field(le=1)] = 0.5
    """The share of a head that rotates. Elsewhere: `--rotary-percent`."""
    rotary_base: Positive = 10000.0
    """Of the rotation's wavelengths."""
    logits_soft_cap: Number | None = 30.0
    """Null or 0: no cap."""
    scale_embeddings: Flag = True
    """Multiply by the root of `hidden_size`, rounded to bf16 as in RecurrentGemma."""
    gated_linear_unit: Flag = True
    """GeGLU; false is a plain GeLU MLP."""
    layernorm_zero_centered_gamma: Flag = True
    """A norm's gain is 1 plus its weight. Elsewhere: `--apply-layernorm-1p`."""
    activations_checkpoint_recurrent: Flag = False
    """Recompute the recurrent blocks in the backward pass."""
    recompute_granularity: Literal["full"] | None = None
    """`full` recomputes every layer; not with the key above. Elsewhere: NeMo `activations_checkpoint_granularity`."""

    @classmethod
    def expand(cls, raw: Any) -> Any:
        if isinstance(raw, Mapping) and isinstance(raw.get("preset"), str):
            return {**PRESETS.get(raw["preset"], {}), **raw}
        return raw

    @property
    def mlp_width(self) -> int:
        return self.ffn_hidden_size or 3 * self.hidden_size

    @property
    def lru_width(self) -> int:
        return self.recurrent_width or self.hidden_size

    @property
    def gate_blocks(self) -> int:
        return self.num_gate_blocks or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """How many leading coordinates of a head rotate."""
        return int(self.head_size * self.rotary_percentage) if self.position_embedding_type == "rope" else 0

    @property
    def vocabulary(self) -> int:
        if self.vocab_size is None:
            raise ValueError("model.vocab_size: set it; outside a job there is no tokenizer to take it from")
        return self.vocab_size

    @property
    def blocks(self) -> tuple[BlockKind, ...]:
        """The kind of each layer."""
        return tuple(map(self.block_at, range(self.num_layers)))

    def block_at(self, layer: int) -> BlockKind:
        return self.block_pattern[layer % len(self.block_pattern)]

    @rule
    def _heads_divide(self) -> Iterator[Problem]:
        if "attention" not in self.blocks:
            return
        if self.hidden_size % self.num_attention_heads:
            yield problem(
                "num_attention_heads",
                f"{self.num_attention_heads} does not divide hidden_size {self.hidden_size}; use a divisor",
            )
        elif self.position_embedding_type == "rope" and (self.rotary_size % 2 or not self.rotary_size):
            yield problem(
                "rotary_percentage",
                f"{self.rotary_percentage} of a head of {self.head_size} (hidden_size / num_attention_heads) "
                f"is {self.rotary_size} coordinates; they rotate in pairs, so make it even and at least 2",
            )
        if self.num_attention_heads % self.num_query_groups:
            yield problem(
                "num_query_groups",
                f"{self.num_query_groups} does not divide num_attention_heads {self.num_attention_heads}; "
                "use a divisor",
            )

    @rule
    def _gate_blocks_divide(self) -> Iterator[Problem]:
        if "recurrent" in self.blocks and self.lru_width % self.gate_blocks:
            yield problem(
                "num_gate_blocks",
                f"{self.gate_blocks} (by default num_attention_heads) does not divide recurrent_width "
                f"{self.lru_width}; use a divisor",
            )

    @rule
    def _one_kind_of_recomputation(self) -> Iterator[Problem]:
        if self.activations_checkpoint_recurrent and self.recompute_granularity:
            yield problem(
                "recompute_granularity",
                "full already covers the recurrent blocks; set this or activations_checkpoint_recurrent",
            )
