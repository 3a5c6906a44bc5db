"""Griffin straight from the paper's formulas, as a function of named weights."""

from functools import partial

import torch
from torch.nn.functional import gelu, softplus

from tiercel.kernels.attention import attention_reference
from tiercel.kernels.convolution import convolution_reference
from tiercel.kernels.rglru import rglru_reference


def plain_logits(spec, weights, tokens, positions):
    positions = positions.T

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        gain = weights[f"{name}.weight"] + spec.layernorm_zero_centered_gamma
        return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def activation(x):
        return gelu(x, approximate="tanh")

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
        return attention_reference(rotate(q), rotate(k), v, positions, window).flatten(2)

    def mlp(name, z):
        up = linear(f"{name}.up", z)
        inner = activation(linear(f"{name}.gate", z)) * up if spec.gated_linear_unit else activation(up)
        return linear(f"{name}.down", inner)

    mixers = {"recurrent": recurrent, "attention": attention, "global_attention": partial(attention, window=2**30)}
    scale = torch.tensor(spec.hidden_size**0.5).bfloat16().float() if spec.scale_embeddings else 1
    x = scale * weights["embedding.weight"][tokens.T]
    for index in range(spec.num_layers):
        name = f"layers.{index}"
        mix = mixers[spec.block_pattern[index % len(spec.block_pattern)]]
        x = x + linear(f"{name}.mixer.output", mix(f"{name}.mixer", norm(f"{name}.mixer_norm", x)))
        x = x + mlp(f"{name}.mlp", norm(f"{name}.mlp_norm", x))
    logits = linear("embedding", norm("final_norm", x)).transpose(0, 1)
    return spec.logits_soft_cap * torch.tanh(logits / spec.logits_soft_cap) if spec.logits_soft_cap else logits
