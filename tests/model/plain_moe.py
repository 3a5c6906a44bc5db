"""A mixture of experts, one token at a time, in fp64."""

import math
from fractions import Fraction

import torch
from megatron.core.transformer.moe.moe_utils import sinkhorn
from torch.nn.functional import gelu


def plain_moe(moe, weights, x, training=True):
    """x: [time, samples, width]. Gives the output, the auxiliary loss, the z-loss and the dropped assignments."""
    tokens, k, experts = x.flatten(0, 1).double(), moe.router_topk, moe.num_experts
    weights = {name: weight.double() for name, weight in weights.items()}
    logits = tokens @ weights["router.weight"].T
    scores = sinkhorn(logits.detach(), tol=1e-6) if moe.load_balancing == "sinkhorn" and training else logits
    affinities = logits.sigmoid() if moe.load_balancing == "bias" else logits.exp()
    if moe.load_balancing == "bias":
        scores = affinities + weights["router.bias"]
    choices = [row.topk(k).indices.tolist() for row in scores]

    queues = [[] for _ in range(experts)]
    for token, chosen in enumerate(choices):
        pre_softmax = k == 1 if moe.pre_softmax is None else moe.pre_softmax
        shares = logits[token].softmax(0)[chosen] if pre_softmax else logits[token, chosen].softmax(0)
        if moe.load_balancing == "bias":
            shares = affinities[token, chosen] / (1 if pre_softmax else affinities[token, chosen].sum())
        for expert, share in zip(chosen, shares, strict=True):
            queues[expert].append((token, share))
    if training and (moe.capacity_factor or 0) > 0:
        capacity = math.ceil(len(tokens) * k * Fraction(str(moe.capacity_factor)) / experts)
        if moe.drop_policy == "probs":
            queues = [sorted(queue, key=lambda entry: -entry[1].item()) for queue in queues]
        queues = [queue[:capacity] for queue in queues]

    outputs = [torch.zeros_like(token) for token in tokens]
    for expert, queue in enumerate(queues):
        for token, share in queue:
            inner = weights["experts.up.weight"][expert] @ tokens[token]
            if "experts.gate.weight" in weights:
                inner = inner * gelu(weights["experts.gate.weight"][expert] @ tokens[token], approximate="tanh")
            else:
                inner = gelu(inner, approximate="tanh")
            scale = share * (moe.topk_scaling_factor or 1)
            outputs[token] = outputs[token] + scale * (weights["experts.down.weight"][expert] @ inner)

    if moe.shared_expert_size:
        gate, up, down = (weights[f"shared_expert.{part}.weight"] for part in ("gate", "up", "down"))
        outputs = [
            y + down @ (gelu(gate @ t, approximate="tanh") * (up @ t)) for y, t in zip(outputs, tokens, strict=True)
        ]

    def balance(pool):
        loads = [sum(expert in choices[token] for token in pool) / (k * len(pool)) for expert in range(experts)]
        return (
            experts
            * (affinities[pool] / affinities[pool].sum(1, keepdim=True)).mean(0)
            @ torch.tensor(loads, dtype=torch.float64)
        )

    pools = x.shape[1] if moe.load_balancing == "seq_aux_loss" else 1
    aux_loss = sum(balance(list(range(first, len(tokens), pools))) for first in range(pools)) / pools
    dropped = k * len(tokens) - sum(map(len, queues))
    return torch.stack(outputs).view(x.shape), aux_loss, logits.logsumexp(1).square().mean(), dropped
