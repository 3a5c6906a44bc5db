"""Griffin, Hawk and their mixtures of experts, for transformers. Tiercel copies this file into an export.

It needs only torch and transformers. Position 0 opens a document, and nothing before it is seen: that serves packed
samples and padding alike.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

_TAPS, _NORM_EPSILON = 4, 1e-6
_QUERIES_AT_ONCE, _STEPS_AT_ONCE = 512, 64

State = dict[str, Tensor]  # each has the batch first


class GriffinConfig(PretrainedConfig):
    """`mixers` has a `type` for each layer, and for attention a `window`. `moe` is None for a dense model."""

    model_type = "tiercel_griffin"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]


class GriffinCache:
    """What each layer remembers: a recurrent state, or the keys that are still in sight."""

    is_compileable = is_croppable = False

    def __init__(self, layers: int) -> None:
        self.states: list[State] = [{} for _ in range(layers)]
        self.length = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beams: Tensor) -> None:
        self.states = [{name: kept[beams.to(kept.device)] for name, kept in state.items()} for state in self.states]


@dataclass
class GriffinOutput(ModelOutput):
    """transformers has had both names for the cache."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: GriffinCache | None = None
    past_key_values: GriffinCache | None = None


class Weights(nn.Module):
    def __init__(self, *shape: int, bias: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))
        if bias:
            self.bias = nn.Parameter(torch.zeros(bias))


class RMSNorm(Weights):
    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config.hidden_size)
        self.offset = float(config.zero_centered_norms)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        return functional.rms_norm(x.float(), gain.shape, gain, _NORM_EPSILON).to(x.dtype)


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _scan(decay: Tensor, inputs: Tensor, h: Tensor) -> Tensor:
    """h = decay * h + inputs, along time. Each round doubles the stretch that a step stands for."""
    outputs = []
    for a, b in zip(decay.split(_STEPS_AT_ONCE, 1), inputs.split(_STEPS_AT_ONCE, 1), strict=True):
        for shift in (2**power for power in range((a.shape[1] - 1).bit_length())):
            b = b + a * functional.pad(b[:, :-shift], (0, 0, shift, 0))
            a = a * functional.pad(a[:, :-shift], (0, 0, shift, 0), value=1)
        outputs.append(b + a * h)
        h = outputs[-1][:, -1:]
    return torch.cat(outputs, 1)


class Recurrent(nn.Module):
    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        hidden, width, blocks = config.hidden_size, config.recurrent_width, config.num_gate_blocks
        side = width // blocks
        self.linear_x, self.linear_y = nn.Linear(hidden, width), nn.Linear(hidden, width)
        self.convolution = Weights(width, _TAPS, bias=(width,))
        self.recurrence_gate, self.input_gate = (Weights(blocks, side, side, bias=(blocks, side)) for _ in range(2))
        self.recurrent_param = nn.Parameter(torch.zeros(width))
        self.output = nn.Linear(width, hidden)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        u, time, positions = self.linear_x(x), x.shape[1], positions[..., None]
        recent = torch.cat([state.get("recent", u.new_zeros(len(u), _TAPS - 1, u.shape[2])), u], 1)
        taps = (
            (positions >= _TAPS - 1 - tap) * self.convolution.weight[:, tap] * recent[:, tap : tap + time].float()
            for tap in range(_TAPS)
        )
        u = sum(taps, self.convolution.bias).to(u.dtype)
        recurrence, opening = (
            (torch.einsum("btgi,gio->btgo", u.unflatten(2, gate.bias.shape), gate.weight) + gate.bias).float().sigmoid()
            for gate in (self.recurrence_gate, self.input_gate)
        )
        log_decay = -8 * functional.softplus(self.recurrent_param.float()) * recurrence.flatten(2)
        scale = (-torch.expm1(2 * log_decay)).clamp(min=1e-12).sqrt().where(positions > 0, 1)
        inputs = scale * opening.flatten(2) * u
        h = _scan(log_decay.exp() * (positions > 0), inputs, state.get("h", torch.zeros_like(inputs[:, :1])))
        state.update(recent=recent[:, 1 - _TAPS :], h=h[:, -1:])
        return self.output(h.to(u.dtype) * _gelu(self.linear_y(x)))


class Attention(nn.Module):
    """A query sees itself and `window` earlier keys; with None, all."""

    def __init__(self, config: GriffinConfig, window: int | None) -> None:
        super().__init__()
        hidden, self.size = config.hidden_size, config.hidden_size // config.num_attention_heads
        self.window, self.pairs, self.base = window, config.rotary_size // 2, config.rotary_base
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key, self.value = (nn.Linear(hidden, self.size * config.num_key_value_heads, bias=False) for _ in range(2))
        self.output = nn.Linear(hidden, hidden)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        pairs = self.pairs
        angles = positions[:, None, :, None] / self.base ** (torch.arange(pairs, device=x.device) / max(1, pairs))
        cos, sin = angles.cos(), angles.sin()
        first, second, rest = x.float().split([pairs, pairs, self.size - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        query, key, value = (
            project(x).unflatten(2, (-1, self.size)).transpose(1, 2) for project in (self.query, self.key, self.value)
        )
        query, key = self._rotate(query, positions), self._rotate(key, positions)
        key, value = (torch.cat([state.get(name, new[:, :, :0]), new], 2) for name, new in (("k", key), ("v", value)))
        keys, outputs = key.shape[2], []
        window, end = keys if self.window is None else self.window, keys - x.shape[1]
        state.update(k=key[:, :, max(0, keys - window) :], v=value[:, :, max(0, keys - window) :])
        for queries, own in zip(query.split(_QUERIES_AT_ONCE, 2), positions.split(_QUERIES_AT_ONCE, 1), strict=True):
            seen = slice(max(0, end - window), end := end + own.shape[1])
            steps = torch.arange(seen.start, seen.stop, device=x.device)
            distance = steps[-own.shape[1] :, None] - steps
            mask = (distance >= 0) & (distance <= own.clamp(max=window)[:, None, :, None])
            parts = queries, key[:, :, seen], value[:, :, seen]
            outputs.append(functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True))
        return self.output(torch.cat(outputs, 2).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GriffinConfig, width: int, *, bias: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, width, bias) if config.gated_linear_unit else None
        self.up, self.down = nn.Linear(config.hidden_size, width, bias), nn.Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_gelu(self.gate(x)) * self.up(x) if self.gate else _gelu(self.up(x)))


class Experts(nn.Module):
    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        count, width, hidden = config.moe["num_experts"], config.moe["width"], config.hidden_size
        self.gate = Weights(count, width, hidden) if config.gated_linear_unit else None
        self.up, self.down = Weights(count, width, hidden), Weights(count, hidden, width)

    def forward(self, x: Tensor, expert: int) -> Tensor:
        up = x @ self.up.weight[expert].T
        return (_gelu(x @ self.gate.weight[expert].T) * up if self.gate else _gelu(up)) @ self.down.weight[expert].T


class MoE(nn.Module):
    """It drops no token."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        self.settings = moe = config.moe
        self.router, self.experts = Weights(moe["num_experts"], config.hidden_size), Experts(config)
        if moe["has_bias"]:
            self.router.register_buffer("bias", torch.zeros(moe["num_experts"], dtype=torch.float32))
        self.shared_expert = MLP(config, moe["shared_width"], bias=False) if moe["shared_width"] else None

    def forward(self, x: Tensor) -> Tensor:
        moe, tokens = self.settings, x.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            logits = tokens.float() @ self.router.weight.float().T
        chosen = (logits.sigmoid() + self.router.bias if moe["has_bias"] else logits).topk(moe["top_k"]).indices
        logarithms = (functional.logsigmoid(logits) if moe["has_bias"] else logits.log_softmax(1)).gather(1, chosen)
        weights = moe["scale"] * (logarithms.softmax(1) if moe["normalizes"] else logarithms.exp())
        output = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            output.index_add_(0, rows, self.experts(tokens[rows], expert) * weights[rows, places, None])
        routed = output.view(x.shape).to(x.dtype)
        return routed + self.shared_expert(x) if self.shared_expert else routed


_MIXERS = {"recurrent": Recurrent, "attention": Attention}


class GriffinLayer(nn.Module):
    def __init__(self, config: GriffinConfig, index: int) -> None:
        super().__init__()
        settings = dict(config.mixers[index])
        self.mixer_norm, self.mlp_norm = RMSNorm(config), RMSNorm(config)
        self.mixer = _MIXERS[settings.pop("type")](config, **settings)
        has_experts = config.moe and index in config.moe["layers"]
        self.mlp = MoE(config) if has_experts else MLP(config, config.intermediate_size, bias=True)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), positions, state)
        return x + self.mlp(self.mlp_norm(x))


class GriffinForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GriffinConfig
    _no_split_modules = ["GriffinLayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["router.bias"]  # noqa: RUF012 (bf16 would round its steps of 0.001)
    _input_embed_layer, _is_stateful, _supports_sdpa = "embedding", True, True

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GriffinLayer(config, index) for index in range(len(config.mixers)))
        self.final_norm = RMSNorm(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the export."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, use_cache: bool | None = None, **others: Any
    ) -> dict[str, Any]:
        cache = others.get("cache") or others.get("past_key_values")
        inputs = {"attention_mask": attention_mask, "cache": cache, "use_cache": use_cache, "logits_to_keep": 1}
        return {"input_ids": input_ids[:, cache.length if cache else 0 :], **inputs}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: GriffinCache | None = None,
        past_key_values: GriffinCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """`labels` are the inputs, unshifted, with -100 where a token does not count."""
        config, time, given = self.config, input_ids.shape[1], cache or past_key_values
        cache = given or GriffinCache(len(self.layers))
        if position_ids is None:
            position_ids = cache.length + torch.arange(time, device=input_ids.device)
            if attention_mask is not None:
                position_ids = attention_mask.long().cumsum(1)[:, -time:] - 1
        if attention_mask is not None:
            if ((attention_mask.int().diff() > 0).sum(1) + attention_mask[:, 0] > 1).any():
                raise ValueError("attention_mask has padding between tokens; to generate, pad on the left")
            position_ids = position_ids * attention_mask[:, -time:].long()

        x = self.embedding(input_ids) * config.embedding_scale
        for layer, state in zip(self.layers, cache.states, strict=True):
            x = layer(x, position_ids.expand_as(input_ids), state)
        cache.length += time
        logits = (self.final_norm(x[:, -logits_to_keep:]) @ self.embedding.weight.T).float()
        if config.logits_soft_cap:
            logits = config.logits_soft_cap * torch.tanh(logits / config.logits_soft_cap)

        loss = None
        if labels is not None:
            total = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
            loss = total / ((labels[:, 1:] != -100).sum() if num_items_in_batch is None else num_items_in_batch)
        kept = cache if given or use_cache else None
        output = GriffinOutput(loss, logits, kept, kept)
        return output.to_tuple() if return_dict is False else output
