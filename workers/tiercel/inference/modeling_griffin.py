"""Griffin, Hawk and their mixtures of experts, for transformers. Tiercel copies this file into an export.

It needs only torch and transformers. Position 0 begins a document, and nothing before it is seen, which handles
packed samples and padding alike.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

_TAPS = 4  # of the causal convolution
_NORM_EPSILON = 1e-6
_QUERY_CHUNK = 512  # bounds attention's mask
_SCAN_CHUNK = 64  # time steps that are scanned in parallel
_IGNORED_LABEL = -100

State = dict[str, Tensor]  # one layer's cache; every tensor has the batch first


class GriffinConfig(PretrainedConfig):
    """The model's sizes, as config.json has them.

    `mixers` has a `type` for each layer, and for attention a `window`. `moe` is None for a dense model.
    """

    model_type = "tiercel_griffin"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]


class GriffinCache:
    """The cache for generation: each layer's recurrent state, or the KV cache of its attention window."""

    is_compileable = is_croppable = False

    def __init__(self, layers: int) -> None:
        self.states: list[State] = [{} for _ in range(layers)]
        self.length = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Give the number of tokens that the model has read."""
        return self.length

    def reorder_cache(self, beams: Tensor) -> None:
        """Select the batch rows that beam search keeps."""
        self.states = [{name: kept[beams.to(kept.device)] for name, kept in state.items()} for state in self.states]


@dataclass
class GriffinOutput(ModelOutput):
    """The result of a forward pass. The cache has two names, as versions of transformers differ."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: GriffinCache | None = None
    past_key_values: GriffinCache | None = None


class Weights(nn.Module):
    """Holds a weight, and a bias if its shape is given."""

    def __init__(self, *shape: int, bias: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))
        if bias:
            self.bias = nn.Parameter(torch.zeros(bias))


class RMSNorm(Weights):
    """RMS normalization in fp32. A zero-centred weight is an offset from a gain of 1."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config.hidden_size)
        self.offset = float(config.zero_centered_norms)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        return functional.rms_norm(x.float(), gain.shape, gain, _NORM_EPSILON).to(x.dtype)


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _scan(decay: Tensor, inputs: Tensor, h: Tensor) -> Tensor:
    """Compute h = decay * h + inputs along time, by a parallel scan in each chunk. Each round doubles a step's span."""
    outputs = []
    for a, b in zip(decay.split(_SCAN_CHUNK, 1), inputs.split(_SCAN_CHUNK, 1), strict=True):
        for shift in (2**power for power in range((a.shape[1] - 1).bit_length())):
            b = b + a * functional.pad(b[:, :-shift], (0, 0, shift, 0))
            a = a * functional.pad(a[:, :-shift], (0, 0, shift, 0), value=1)
        outputs.append(b + a * h)
        h = outputs[-1][:, -1:]
    return torch.cat(outputs, 1)


def _gate(u: Tensor, gate: Weights) -> Tensor:
    """Apply a block-diagonal projection and a sigmoid, and give fp32."""
    logits = torch.einsum("btgi,gio->btgo", u.unflatten(2, gate.bias.shape), gate.weight) + gate.bias
    return logits.float().sigmoid().flatten(2)


class Recurrent(nn.Module):
    """Griffin's recurrent block: a causal convolution and the RG-LRU, gated by a GELU branch."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        hidden, width, blocks = config.hidden_size, config.recurrent_width, config.num_gate_blocks
        side = width // blocks  # the gates' matrices are block-diagonal
        self.linear_x = nn.Linear(hidden, width)
        self.linear_y = nn.Linear(hidden, width)
        self.convolution = Weights(width, _TAPS, bias=(width,))
        self.recurrence_gate = Weights(blocks, side, side, bias=(blocks, side))
        self.input_gate = Weights(blocks, side, side, bias=(blocks, side))
        self.recurrent_param = nn.Parameter(torch.zeros(width))
        self.output = nn.Linear(width, hidden)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        time = x.shape[1]
        positions = positions[..., None]
        u = self.linear_x(x)  # [batch, time, width]
        recent = torch.cat([state.get("recent", u.new_zeros(len(u), _TAPS - 1, u.shape[2])), u], 1)
        taps = (
            (positions >= _TAPS - 1 - tap) * self.convolution.weight[:, tap] * recent[:, tap : tap + time].float()
            for tap in range(_TAPS)
        )
        u = sum(taps, self.convolution.bias).to(u.dtype)

        log_decay = -8 * functional.softplus(self.recurrent_param.float()) * _gate(u, self.recurrence_gate)
        scale = (-torch.expm1(2 * log_decay)).clamp(min=1e-12).sqrt().where(positions > 0, 1)
        inputs = scale * _gate(u, self.input_gate) * u
        h = _scan(log_decay.exp() * (positions > 0), inputs, state.get("h", torch.zeros_like(inputs[:, :1])))
        state.update(recent=recent[:, 1 - _TAPS :], h=h[:, -1:])
        return self.output(h.to(u.dtype) * _gelu(self.linear_y(x)))


class Attention(nn.Module):
    """Causal grouped-query attention with RoPE. A query sees itself and `window` earlier keys, or with None all."""

    def __init__(self, config: GriffinConfig, window: int | None) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.size = hidden // config.num_attention_heads  # of a head
        self.window = window
        self.pairs = config.rotary_size // 2  # of channels that RoPE rotates
        self.base = config.rotary_base
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.key = nn.Linear(hidden, self.size * config.num_key_value_heads, bias=False)
        self.value = nn.Linear(hidden, self.size * config.num_key_value_heads, bias=False)
        self.output = nn.Linear(hidden, hidden)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        pairs = self.pairs
        angles = positions[:, None, :, None] / self.base ** (torch.arange(pairs, device=x.device) / max(1, pairs))
        cos, sin = angles.cos(), angles.sin()
        first, second, rest = x.float().split([pairs, pairs, self.size - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.size)).transpose(1, 2)  # [batch, heads, time, size]

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        query = self._rotate(self._heads(self.query(x)), positions)
        key = self._rotate(self._heads(self.key(x)), positions)
        value = self._heads(self.value(x))
        key = torch.cat([state.get("k", key[:, :, :0]), key], 2)
        value = torch.cat([state.get("v", value[:, :, :0]), value], 2)
        length = key.shape[2]
        window = length if self.window is None else self.window
        first_kept = max(0, length - window)
        state.update(k=key[:, :, first_kept:], v=value[:, :, first_kept:])

        outputs = []
        start = length - x.shape[1]  # of a chunk of queries, among the keys
        for queries, own in zip(query.split(_QUERY_CHUNK, 2), positions.split(_QUERY_CHUNK, 1), strict=True):
            count = own.shape[1]
            seen = slice(max(0, start - window), start + count)
            steps = torch.arange(seen.start, seen.stop, device=x.device)
            distance = steps[-count:, None] - steps
            # A query's position is its distance from the start of its document.
            mask = (distance >= 0) & (distance <= own.clamp(max=window)[:, None, :, None])
            keys, values = key[:, :, seen], value[:, :, seen]
            outputs.append(functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
            start += count
        return self.output(torch.cat(outputs, 2).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """A GeGLU MLP, or without a gate a plain GELU one."""

    def __init__(self, config: GriffinConfig, width: int, *, bias: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, width, bias) if config.gated_linear_unit else None
        self.up = nn.Linear(config.hidden_size, width, bias)
        self.down = nn.Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_gelu(self.gate(x)) * self.up(x) if self.gate else _gelu(self.up(x)))


class Experts(nn.Module):
    """One layer's expert MLPs, with their weights stacked. A call runs one of them."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        count, width, hidden = config.moe["num_experts"], config.moe["width"], config.hidden_size
        self.gate = Weights(count, width, hidden) if config.gated_linear_unit else None
        self.up = Weights(count, width, hidden)
        self.down = Weights(count, hidden, width)

    def forward(self, x: Tensor, expert: int) -> Tensor:
        up = x @ self.up.weight[expert].T
        inner = _gelu(x @ self.gate.weight[expert].T) * up if self.gate else _gelu(up)
        return inner @ self.down.weight[expert].T


class MoE(nn.Module):
    """A dropless mixture of experts with top-k routing, and optionally a shared expert."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        self.settings = moe = config.moe
        self.router = Weights(moe["num_experts"], config.hidden_size)
        self.experts = Experts(config)
        if moe["has_bias"]:
            self.router.register_buffer("bias", torch.zeros(moe["num_experts"], dtype=torch.float32))
        self.shared_expert = MLP(config, moe["shared_width"], bias=False) if moe["shared_width"] else None

    def forward(self, x: Tensor) -> Tensor:
        moe = self.settings
        tokens = x.flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            logits = tokens.float() @ self.router.weight.float().T
        if moe["has_bias"]:  # it chooses the experts, but does not weight them
            scores = logits.sigmoid() + self.router.bias
            log_probs = functional.logsigmoid(logits)
        else:
            scores = logits
            log_probs = logits.log_softmax(1)
        chosen = scores.topk(moe["top_k"]).indices
        log_probs = log_probs.gather(1, chosen)
        weights = moe["scale"] * (log_probs.softmax(1) if moe["normalizes"] else log_probs.exp())
        output = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, slots = (chosen == expert).nonzero(as_tuple=True)
            output.index_add_(0, rows, self.experts(tokens[rows], expert) * weights[rows, slots, None])
        routed = output.view(x.shape).to(x.dtype)
        return routed + self.shared_expert(x) if self.shared_expert else routed


_MIXERS = {"recurrent": Recurrent, "attention": Attention}


class GriffinLayer(nn.Module):
    """A pre-norm residual layer: a recurrent or attention block, and then an MLP or a mixture of experts."""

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
    """A Griffin language model, whose head is tied to its embedding."""

    config_class = GriffinConfig
    _no_split_modules = ["GriffinLayer"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["router.bias"]  # noqa: RUF012 (bf16 would round its steps of 0.001)
    _input_embed_layer = "embedding"
    _is_stateful = True
    _supports_sdpa = True

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GriffinLayer(config, index) for index in range(len(config.mixers)))
        self.final_norm = RMSNorm(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Initialize nothing, as every weight comes from the export."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, use_cache: bool | None = None, **others: Any
    ) -> dict[str, Any]:
        """Give the arguments of `forward` for one step of generation, with only the tokens that the cache lacks."""
        cache = others.get("cache") or others.get("past_key_values")
        inputs = {"attention_mask": attention_mask, "cache": cache, "use_cache": use_cache, "logits_to_keep": 1}
        cached = cache.length if cache else 0
        return {"input_ids": input_ids[:, cached:], **inputs}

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
        """Compute the logits, and with `labels` the loss. Labels are the inputs, unshifted, with -100 where masked."""
        config = self.config
        time = input_ids.shape[1]
        given = cache or past_key_values
        cache = given or GriffinCache(len(self.layers))
        if position_ids is None:
            position_ids = cache.length + torch.arange(time, device=input_ids.device)
            if attention_mask is not None:
                position_ids = attention_mask.long().cumsum(1)[:, -time:] - 1
        if attention_mask is not None:
            unmasked_spans = (attention_mask.int().diff() > 0).sum(1) + attention_mask[:, 0]
            if (unmasked_spans > 1).any():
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
            if num_items_in_batch is None:
                num_items_in_batch = (labels[:, 1:] != _IGNORED_LABEL).sum()
            loss = total / num_items_in_batch
        kept = cache if given or use_cache else None
        output = GriffinOutput(loss, logits, kept, kept)
        return output.to_tuple() if return_dict is False else output
