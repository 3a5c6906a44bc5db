"""transformers' RecurrentGemma in a bare loop with AdamW."""

import time
from collections.abc import Iterator

import torch

from benchmarks.machine import DEVICE, THREADS
from tiercel.spec.model import ModelSpec


def transformers_rates(shape: ModelSpec, batch: int, length: int, *, bf16: bool = False) -> Iterator[float]:
    """Tokens per second, step after step. `bf16` is autocast over fp32 weights, as in transformers' own Trainer."""
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

    torch.set_num_threads(THREADS)
    config = RecurrentGemmaConfig(
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        lru_width=shape.lru_width,
        intermediate_size=2 * shape.mlp_width,
        num_attention_heads=shape.num_attention_heads,
        num_key_value_heads=shape.num_query_groups,
        vocab_size=shape.vocabulary,
        attention_window_size=shape.window_size + 1,
    )
    with DEVICE:
        model = RecurrentGemmaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        tokens = torch.randint(shape.vocabulary, (batch, length), device=DEVICE)
        started = time.perf_counter()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        yield tokens.numel() / (time.perf_counter() - started)
