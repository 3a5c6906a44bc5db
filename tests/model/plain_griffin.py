"""Griffin straight from the paper's formulas, as a function of named weights."""

from functools import partial

import torch
from torch.nn.functional import gelu, silu, softplus

from tiercel.kernels.attention import attention_reference
from tiercel.kernels.convolution import convolution_reference
from tiercel.kernels.gated_delta import gated_delta_reference
from tiercel.kernels.rglru import rglru_reference


def plain_logits(spec, weights, tokens, positions):
    positions = positions.T

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x, offset=spec.layernorm_zero_centered_gamma):
        gain = weights[f"{name}.weight"] + offset
        return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def activation(x):
        return gelu(x, approximate="tanh") if spec.activation == "gelu" else silu(x)

    def recurrent(name, z):
        taps, bias = weights[f"{name}.convolution.weight"], weights[f"{name}.convolution.bias"]
        u = convolution_reference(linear(f"{name}.linear_x", z), taps, bias, positions)
        r, i = (
            u @ torch.block_diag(*weights[f"{name}.{gate}.weight"]) + weights[f"{name}.{gate}.bias"].flatten()
            for gate in ("recurrence_gate", "input_gate")
        )
        rate = -8 * softplus(weights[f"{name}.recurrent_param"])
        return rglru_reference(u, r, i, linear(f"{name}.linear_y", z), rate, positions == 0)

    def rotate(x):
        pairs = int(x.shape[-1] * spec.rotary_percentage) // 2 if spec.position_embedding_type == "rope" else 0
        angles = positions[..., None, None] * spec.rotary_base ** (-torch.arange(pairs) / pairs)
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    def attention(name, z, window=spec.window_size):
        q, k, v = (
            linear(f"{name}.{part}", z).unflatten(-1, (-1, spec.head_size)) for part in ("query", "key", "value")
        )
        if spec.qk_norm:
            q, k = norm(f"{name}.query_norm", q), norm(f"{name}.key_norm", k)
        mixed = attention_reference(rotate(q), rotate(k), v, positions, window).flatten(2)
        return mixed * linear(f"{name}.gate", z).sigmoid() if spec.attention_gate else mixed

    def gated_delta(name, z):
        options = spec.block_options.get("gated_delta", {})
        key_heads = options.get("num_key_heads", spec.num_attention_heads)

        def heads(part, count):
            x = linear(f"{name}.{part}", z)
            x = convolution_reference(x, weights[f"{name}.{part}_convolution.weight"], torch.zeros(()), positions)
            return silu(x).unflatten(-1, (count, -1))

        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (heads(p, key_heads) for p in ("query", "key")))
        v, beta = heads("value", options.get("num_value_heads", key_heads)), linear(f"{name}.beta", z).sigmoid()
        g = -weights[f"{name}.A_log"].exp() * softplus(linear(f"{name}.decay", z) + weights[f"{name}.dt_bias"])
        mixed = gated_delta_reference(q / q.shape[-1] ** 0.5, k, v, g, beta, positions == 0)
        return norm(f"{name}.norm", mixed, 0).flatten(2) * silu(linear(f"{name}.gate", z))

    def mlp(name, z):
        up = linear(f"{name}.up", z)
        inner = activation(linear(f"{name}.gate", z)) * up if spec.gated_linear_unit else activation(up)
        return linear(f"{name}.down", inner)

    mixers = {"recurrent": recurrent, "attention": attention, "global_attention": partial(attention, window=2**30)}
    mixers["gated_delta"] = gated_delta
    scale = torch.tensor(spec.hidden_size**0.5).bfloat16().float() if spec.scale_embeddings else 1
    x = scale * weights["embedding.weight"][tokens.T]
    for index in range(spec.num_layers):
        name = f"layers.{index}"
        mix = mixers[spec.block_pattern[index % len(spec.block_pattern)]]
        x = x + linear(f"{name}.mixer.output", mix(f"{name}.mixer", norm(f"{name}.mixer_norm", x)))
        x = x + mlp(f"{name}.mlp", norm(f"{name}.mlp_norm", x))
    logits = linear("embedding" if spec.tie_embeddings else "head", norm("final_norm", x)).transpose(0, 1)
    return spec.logits_soft_cap * torch.tanh(logits / spec.logits_soft_cap) if spec.logits_soft_cap else logits
