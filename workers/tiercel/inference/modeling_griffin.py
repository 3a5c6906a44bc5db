"""Griffin, Hawk, Gated DeltaNet hybrids and their mixtures of experts, for transformers.

Tiercel copies this file into an export. It needs only torch and transformers. Position 0 begins a document, and nothing
before it is seen, which handles packed samples and padding alike.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.generic import ModelOutput

_IS_VERSION_4 = transformers.__version__.startswith("4.")
_TAPS = 4  # of the causal convolution
_NORM_EPSILON = 1e-6
_QUERY_CHUNK = 512  # bounds attention's mask
_SCAN_CHUNK = 64  # time steps that a recurrence takes in parallel
_IGNORED_LABEL = -100
_INITIAL_STD = 0.02  # of weights that no checkpoint supplies

_gelu = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Any] = {"gelu": _gelu, "silu": functional.silu}
_CONFIG_DEFAULTS = {
    "head_dim": None,  # hidden_size over the heads
    "activation": "gelu",
    "linear_bias": True,
    "qk_norm": False,
    "attention_gate": False,
    "tie_word_embeddings": True,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}

State = dict[str, Tensor]  # one layer's cache; every tensor has the batch first


class GriffinConfig(PretrainedConfig):
    """The model's sizes, as config.json has them.

    `mixers` has a `type` for each layer, and that block's own sizes. `moe` is None for a dense model.
    """

    model_type = "tiercel_griffin"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]
    # TRL applies the LM head itself, and finds the cap under Gemma's name.
    attribute_map: ClassVar[dict[str, str]] = {"final_logit_softcapping": "logits_soft_cap"}

    def __init__(self, **keys: Any) -> None:
        super().__init__(**{**_CONFIG_DEFAULTS, **keys})

    def to_dict(self) -> dict[str, Any]:
        """Give the keys to save. `architectures` names Auto classes, as `transformers serve` can load no others."""
        keys = super().to_dict()
        if keys.get("architectures"):
            autos = {"GriffinModel": "AutoModel", "GriffinForCausalLM": "AutoModelForCausalLM"}
            keys["architectures"] = [autos.get(name, name) for name in keys["architectures"]]
        return keys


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
class GriffinModelOutput(ModelOutput):
    """The result of the base model. The cache has two names, as versions of transformers differ."""

    last_hidden_state: Tensor | None = None
    cache: GriffinCache | None = None
    past_key_values: GriffinCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, and then `last_hidden_state`
    attentions: None = None  # the attention kernel gives no weights


@dataclass
class GriffinOutput(ModelOutput):
    """The result of the language model, with the base model's cache and hidden states."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: GriffinCache | None = None
    past_key_values: GriffinCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: None = None


class RMSNorm(nn.Module):
    """RMS normalization in fp32. A zero-centred weight is an offset from a gain of 1."""

    def __init__(self, size: int, *, zero_centered: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.offset = float(zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        return functional.rms_norm(x.float(), gain.shape, gain, _NORM_EPSILON).to(x.dtype)


class Convolution(nn.Module):
    """A short causal depthwise convolution, which stops at a document's start. `key` is its entry in the cache."""

    def __init__(self, width: int, key: str, *, bias: bool) -> None:
        super().__init__()
        self.key = key
        self.weight = nn.Parameter(torch.empty(width, _TAPS))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        batch, time, width = x.shape
        inputs = torch.cat([state.get(self.key, x.new_zeros(batch, _TAPS - 1, width)), x], 1)
        state[self.key] = inputs[:, 1 - _TAPS :].clone()  # a view would keep the whole prompt's inputs
        taps = (
            (positions[..., None] >= _TAPS - 1 - tap) * self.weight[:, tap] * inputs[:, tap : tap + time].float()
            for tap in range(_TAPS)
        )
        return sum(taps, x.new_zeros(()) if self.bias is None else self.bias).to(x.dtype)


class Gate(nn.Module):
    """A block-diagonal projection and a sigmoid, which gives fp32."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        side = width // blocks
        self.weight = nn.Parameter(torch.empty(blocks, side, side))
        self.bias = nn.Parameter(torch.empty(blocks, side))

    def forward(self, x: Tensor) -> Tensor:
        logits = torch.einsum("btgi,gio->btgo", x.unflatten(2, self.bias.shape), self.weight) + self.bias
        return logits.float().sigmoid().flatten(2)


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


class Recurrent(nn.Module):
    """Griffin's recurrent block: a causal convolution and the RG-LRU, gated by a GELU branch."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.recurrent_width
        self.linear_x = nn.Linear(hidden, width, config.linear_bias)
        self.linear_y = nn.Linear(hidden, width, config.linear_bias)
        self.convolution = Convolution(width, "recent", bias=True)
        self.recurrence_gate = Gate(width, config.num_gate_blocks)
        self.input_gate = Gate(width, config.num_gate_blocks)
        self.recurrent_param = nn.Parameter(torch.empty(width))
        self.output = nn.Linear(width, hidden, config.linear_bias)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        u = self.convolution(self.linear_x(x), positions, state)  # [batch, time, width]
        continues = positions[..., None] > 0
        log_decay = -8 * functional.softplus(self.recurrent_param.float()) * self.recurrence_gate(u)
        scale = (-torch.expm1(2 * log_decay)).clamp(min=1e-12).sqrt().where(continues, 1)
        inputs = scale * self.input_gate(u) * u
        h = _scan(log_decay.exp() * continues, inputs, state.get("h", torch.zeros_like(inputs[:, :1])))
        state["h"] = h[:, -1:].clone()
        return self.output(h.to(u.dtype) * _gelu(self.linear_y(x)))


def _delta_rule_chunk(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, opens: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the gated delta rule to a few tokens at once. Give their outputs, and the memory after them.

    `memory` is [batch, heads, key size, value size], and the rest [batch, heads, time, size or 1]. What a token writes
    depends linearly on what the earlier ones wrote, so one triangular solve gives all of it.
    """
    elapsed, document = log_decay.cumsum(2), opens.cumsum(2)
    follows = (document == document.mT).tril()
    decay = (elapsed - elapsed.mT).where(follows, -torch.inf).exp()  # from a column's token to a row's
    remaining = elapsed.exp() * (document == 0)  # of the memory that came in
    errors = v - (k * remaining) @ memory
    written = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), beta * errors, upper=False, unitriangular=True)
    output = (q * remaining) @ memory + (decay * (q @ k.mT)) @ written
    return output, remaining[:, :, -1:] * memory + (k.mT * decay[:, :, -1:]) @ written


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON)


class GatedDelta(nn.Module):
    """Gated DeltaNet: short convolutions, the gated delta rule in fp32, and a gated norm on each head's output."""

    def __init__(
        self, config: GriffinConfig, num_key_heads: int, num_value_heads: int, key_head_size: int, value_head_size: int
    ) -> None:
        super().__init__()
        hidden, keys, values = config.hidden_size, num_key_heads * key_head_size, num_value_heads * value_head_size
        self.heads, self.key_size, self.value_size = num_value_heads, key_head_size, value_head_size
        self.query = nn.Linear(hidden, keys, bias=False)
        self.key = nn.Linear(hidden, keys, bias=False)
        self.value = nn.Linear(hidden, values, bias=False)
        self.gate = nn.Linear(hidden, values, bias=False)
        self.beta = nn.Linear(hidden, num_value_heads, bias=False)
        self.decay = nn.Linear(hidden, num_value_heads, bias=False)
        self.query_convolution = Convolution(keys, "query", bias=False)
        self.key_convolution = Convolution(keys, "key", bias=False)
        self.value_convolution = Convolution(values, "value", bias=False)
        self.A_log = nn.Parameter(torch.empty(num_value_heads))
        self.dt_bias = nn.Parameter(torch.empty(num_value_heads))
        self.norm = RMSNorm(value_head_size, zero_centered=False)
        self.output = nn.Linear(values, hidden, config.linear_bias)

    def _heads(self, x: Tensor, size: int) -> Tensor:
        """Give [batch, value heads, time, size] in fp32. Consecutive value heads share a key head."""
        heads = x.float().unflatten(2, (-1, size)).transpose(1, 2)
        return heads.repeat_interleave(self.heads // heads.shape[1], 1)

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        q = self._heads(functional.silu(self.query_convolution(self.query(x), positions, state)), self.key_size)
        k = self._heads(functional.silu(self.key_convolution(self.key(x), positions, state)), self.key_size)
        v = self._heads(functional.silu(self.value_convolution(self.value(x), positions, state)), self.value_size)
        log_decay = -self.A_log.float().exp() * functional.softplus(self.decay(x).float() + self.dt_bias)
        inputs = (
            _unit_length(q) * self.key_size**-0.5,
            _unit_length(k),
            v,
            self._heads(log_decay, 1),
            self._heads(self.beta(x), 1).sigmoid(),
            positions[:, None, :, None] == 0,
        )
        memory = state["memory"] if "memory" in state else v.new_zeros(*v.shape[:2], self.key_size, self.value_size)
        outputs = []
        with torch.autocast(x.device.type, enabled=False):
            for chunk in zip(*(each.split(_SCAN_CHUNK, 2) for each in inputs), strict=True):
                output, memory = _delta_rule_chunk(memory, *chunk)
                outputs.append(output)
        state["memory"] = memory
        gate = self.gate(x)
        mixed = self.norm(torch.cat(outputs, 2)).transpose(1, 2).flatten(2)
        return self.output((mixed * functional.silu(gate.float())).to(gate.dtype))


class Attention(nn.Module):
    """Causal grouped-query attention with RoPE, and optionally QK-norm and an output gate.

    A query sees itself and `window` earlier keys, or with None all.
    """

    def __init__(self, config: GriffinConfig, window: int | None) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.size = config.head_dim or hidden // config.num_attention_heads
        queries, keys = self.size * config.num_attention_heads, self.size * config.num_key_value_heads
        self.window = window
        self.pairs = config.rotary_size // 2  # of channels that RoPE rotates
        self.base = config.rotary_base
        self.query = nn.Linear(hidden, queries, bias=False)
        self.key = nn.Linear(hidden, keys, bias=False)
        self.value = nn.Linear(hidden, keys, bias=False)
        self.gate = nn.Linear(hidden, queries, bias=False) if config.attention_gate else None
        norm = partial(RMSNorm, self.size, zero_centered=config.zero_centered_norms) if config.qk_norm else nn.Identity
        self.query_norm, self.key_norm = norm(), norm()
        self.output = nn.Linear(queries, hidden, config.linear_bias)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        pairs = self.pairs
        angles = positions[:, None, :, None] / self.base ** (torch.arange(pairs, device=x.device) / max(1, pairs))
        cos, sin = angles.cos(), angles.sin()
        first, second, rest = x.float().split([pairs, pairs, self.size - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.size)).transpose(1, 2)  # [batch, heads, time, size]

    def forward(self, x: Tensor, positions: Tensor, state: State) -> Tensor:
        query = self._rotate(self.query_norm(self._heads(self.query(x))), positions)
        key = self._rotate(self.key_norm(self._heads(self.key(x))), positions)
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
        mixed = torch.cat(outputs, 2).transpose(1, 2).flatten(2)
        return self.output(mixed * self.gate(x).sigmoid() if self.gate else mixed)


class MLP(nn.Module):
    """A GeGLU or SwiGLU MLP, or without a gate a plain GELU or SiLU one."""

    def __init__(self, config: GriffinConfig, width: int, *, bias: bool) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.activation]
        self.gate = nn.Linear(config.hidden_size, width, bias) if config.gated_linear_unit else None
        self.up = nn.Linear(config.hidden_size, width, bias)
        self.down = nn.Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        return self.down(self.activation(self.gate(x)) * up if self.gate else self.activation(up))


class ExpertLinear(nn.Module):
    """One projection of all of a layer's experts, with their weights stacked."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, x: Tensor, rows: list[int]) -> Tensor:
        """Project tokens that are sorted by expert. `rows` says how many each expert has."""
        return torch.cat([own @ weight.T for own, weight in zip(x.split(rows), self.weight, strict=True) if len(own)])


class Experts(nn.Module):
    """One layer's expert MLPs."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        count, width, hidden = config.moe["num_experts"], config.moe["width"], config.hidden_size
        self.activation = _ACTIVATIONS[config.activation]
        self.gate = ExpertLinear(count, hidden, width) if config.gated_linear_unit else None
        self.up = ExpertLinear(count, hidden, width)
        self.down = ExpertLinear(count, width, hidden)

    def forward(self, x: Tensor, rows: list[int]) -> Tensor:
        up = self.up(x, rows)
        return self.down(self.activation(self.gate(x, rows)) * up if self.gate else self.activation(up), rows)


class Router(nn.Module):
    """Top-k routing in fp32, by a softmax or by sigmoids with a bias."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        self.settings = moe = config.moe
        self.weight = nn.Parameter(torch.empty(moe["num_experts"], config.hidden_size))
        self.bias: Tensor | None
        self.register_buffer("bias", torch.zeros(moe["num_experts"], dtype=torch.float32) if moe["has_bias"] else None)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Give each token's experts and their weights, both [tokens, k]."""
        moe = self.settings
        with torch.autocast(tokens.device.type, enabled=False):
            logits = tokens.float() @ self.weight.float().T
        if self.bias is None:
            scores, log_probs = logits, logits.log_softmax(1)
        else:  # it chooses the experts, but does not weight them
            scores, log_probs = logits.sigmoid() + self.bias, functional.logsigmoid(logits)
        chosen = scores.topk(moe["top_k"]).indices
        log_probs = log_probs.gather(1, chosen)
        return chosen, moe["scale"] * (log_probs.softmax(1) if moe["normalizes"] else log_probs.exp())


class MoE(nn.Module):
    """A dropless mixture of experts, and optionally a shared expert with a sigmoid gate."""

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__()
        moe = config.moe
        self.count = moe["num_experts"]
        self.router = Router(config)
        self.experts = Experts(config)
        self.shared_expert = MLP(config, moe["shared_width"], bias=False) if moe["shared_width"] else None
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False) if moe.get("shared_gate") else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        chosen, weights = self.router(tokens)
        order = chosen.flatten().argsort()
        rows = chosen.flatten().bincount(minlength=self.count).tolist()
        outputs = self.experts(tokens[order // chosen.shape[1]], rows)[order.argsort()].unflatten(0, chosen.shape)
        routed = (outputs * weights[..., None]).sum(1).view(x.shape).to(x.dtype)
        if not self.shared_expert:
            return routed
        shared = self.shared_expert(x)
        return routed + (shared * self.shared_expert_gate(x).sigmoid() if self.shared_expert_gate else shared)


_MIXERS = {"recurrent": Recurrent, "attention": Attention, "gated_delta": GatedDelta}


class GriffinLayer(GradientCheckpointingLayer):
    """A pre-norm residual layer: a temporal mixing block, and then an MLP or a mixture of experts."""

    def __init__(self, config: GriffinConfig, index: int) -> None:
        super().__init__()
        settings = dict(config.mixers[index])
        self.mixer_norm = RMSNorm(config.hidden_size, zero_centered=config.zero_centered_norms)
        self.mixer = _MIXERS[settings.pop("type")](config, **settings)
        self.mlp_norm = RMSNorm(config.hidden_size, zero_centered=config.zero_centered_norms)
        has_experts = config.moe and index in config.moe["layers"]
        self.mlp = MoE(config) if has_experts else MLP(config, config.intermediate_size, bias=config.linear_bias)

    def forward(self, x: Tensor, positions: Tensor, state: State | None) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), positions, {} if state is None else state)
        return x + self.mlp(self.mlp_norm(x))


class GriffinPreTrainedModel(PreTrainedModel):
    """The settings and the initialization that the base model and the language model share."""

    config_class = GriffinConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["GriffinLayer"]  # noqa: RUF012
    # bf16 would round the routing bias's steps of 0.001. transformers 4 can keep only whole modules in fp32.
    _keep_in_fp32_modules_strict = [] if _IS_VERSION_4 else ["router.bias"]
    _is_stateful = True
    _supports_sdpa = True

    def _init_weights(self, module: nn.Module) -> None:
        """Initialize what no checkpoint supplies, such as the rows of new tokens."""
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(module, RMSNorm):
                nn.init.constant_(tensor, 1 - module.offset)
            elif name != "weight":
                nn.init.zeros_(tensor)
            elif tensor.is_floating_point():  # and not quantized
                nn.init.normal_(tensor, std=_INITIAL_STD)


def _positions(x: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None, cached: int) -> Tensor:
    """Give each token's distance from the start of its document. Padding is at 0, and so is the token after it."""
    batch, time, _ = x.shape
    if attention_mask is None:
        earlier = cached + torch.arange(time, device=x.device)
    elif attention_mask.shape != (batch, cached + time):
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}; make it [{batch}, {cached + time}], with the "
            "cached tokens, and mark packed documents by position_ids"
        )
    else:
        mask = attention_mask.to(x.device).bool().long()
        if ((mask.diff() > 0).sum(1) + mask[:, 0] > 1).any():
            raise ValueError("attention_mask has padding between tokens; to generate, pad on the left")
        earlier = ((mask.cumsum(1) - 1) * mask)[:, cached:]
    return (earlier if position_ids is None else earlier.minimum(position_ids.to(x.device))).expand(batch, time)


class GriffinModel(GriffinPreTrainedModel):
    """The embedding, the layers and the final norm, with no LM head."""

    _keys_to_ignore_on_load_unexpected = [r"lm_head\.weight"]  # noqa: RUF012

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GriffinLayer(config, index) for index in range(len(config.mixers)))
        self.final_norm = RMSNorm(config.hidden_size, zero_centered=config.zero_centered_norms)
        self.post_init()

    def _choose_cache(self, given: GriffinCache | None, use_cache: bool | None) -> GriffinCache | None:
        """Give the cache to update, if any. Layers that the backward pass runs again would update it twice."""
        is_checkpointed = any(layer.gradient_checkpointing for layer in self.layers)
        recomputes = is_checkpointed and self.training and torch.is_grad_enabled()
        if given is None:
            if use_cache is None:
                use_cache = getattr(self.config, "use_cache", True) and not self.training
            return GriffinCache(len(self.layers)) if use_cache and not recomputes else None
        if not hasattr(given, "states"):
            raise TypeError(f"a {type(given).__name__} holds no recurrent state; pass a cache that this model gave")
        if recomputes:
            raise ValueError("gradient checkpointing cannot go on from a cache; disable it, or pass the whole sequence")
        return given

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: GriffinCache | None = None,
        past_key_values: GriffinCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Compute the hidden states. `inputs_embeds` are as the embedding gives them, before its scale.

        Other keywords are ignored, as trainers pass every model those of other models' kernels.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        cache = self._choose_cache(past_key_values if cache is None else cache, use_cache)
        x = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds) * self.config.embedding_scale
        positions = _positions(x, position_ids, attention_mask, cache.length if cache else 0)
        layer_inputs = []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                layer_inputs.append(x)
            x = layer(x, positions, cache.states[index] if cache else None)
        if cache:
            cache.length += x.shape[1]
        x = self.final_norm(x)
        output = GriffinModelOutput(x, cache, cache, (*layer_inputs, x) if output_hidden_states else None)
        return output.to_tuple() if return_dict is False else output


class GriffinForCausalLM(GriffinPreTrainedModel, GenerationMixin):
    """The base model with an LM head, which may be tied to its embedding."""

    _tied_weights_keys: Any = ["lm_head.weight"] if _IS_VERSION_4 else {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: GriffinConfig) -> None:
        super().__init__(config)
        if _IS_VERSION_4 and not config.tie_word_embeddings:  # it would take the head for a part of the base model
            raise ValueError("transformers 4 cannot load this model's untied LM head; install transformers 5")
        self.model = GriffinModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: GriffinCache | None = None,
        past_key_values: GriffinCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Compute the logits, and with `labels` the loss. Labels are the inputs, unshifted, with -100 where masked.

        `shift_labels` are the next tokens, and take their place. Other keywords go to the base model.
        """
        base = self.model(
            input_ids, attention_mask, position_ids, inputs_embeds, cache, past_key_values, use_cache, **kwargs
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(base.last_hidden_state[:, kept]).float()
        if cap := self.config.logits_soft_cap:
            logits = cap * torch.tanh(logits / cap)

        if shift_labels is None and labels is not None:
            shift_labels = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
        loss = None
        if shift_labels is not None:
            targets = shift_labels.to(logits.device).flatten()
            count = (targets != _IGNORED_LABEL).sum() if num_items_in_batch is None else num_items_in_batch
            total = functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
            loss = total / torch.as_tensor(count, device=total.device).clamp(min=1)
        output = GriffinOutput(loss, logits, base.cache, base.cache, base.hidden_states)
        return output.to_tuple() if return_dict is False else output
