"""transformers' models at Tiercel's sizes, and their speed in a bare loop with AdamW."""

import time
from collections.abc import Iterator

import torch

from benchmarks.machine import DEVICE, THREADS
from tiercel.spec.costs import count_parameters
from tiercel.spec.model import ModelSpec


def _recurrent_gemma(shape: ModelSpec) -> torch.nn.Module:
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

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
    return RecurrentGemmaForCausalLM(config)


def qwen3_5(shape: ModelSpec) -> torch.nn.Module:
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    sizes = shape.kind_at(0).sizes
    config = Qwen3_5TextConfig(
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.num_attention_heads,
        num_key_value_heads=shape.num_query_groups,
        head_dim=shape.head_size,
        linear_num_key_heads=sizes.num_key_heads,
        linear_num_value_heads=sizes.num_value_heads,
        linear_key_head_dim=sizes.key_head_size,
        linear_value_head_dim=sizes.value_head_size,
        vocab_size=shape.vocabulary,
    )
    return Qwen3_5ForCausalLM(config)


def llama(shape: ModelSpec) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.num_attention_heads,
        num_key_value_heads=shape.num_query_groups,
        vocab_size=shape.vocabulary,
    )
    return LlamaForCausalLM(config)


def transformers_rates(shape: ModelSpec, batch: int, length: int, *, bf16: bool = False) -> Iterator[float]:
    """Yield each step's tokens per second. `bf16` is autocast over fp32 weights, as in transformers' own Trainer."""
    torch.set_num_threads(THREADS)
    with DEVICE:
        model = qwen3_5(shape) if "gated_delta" in shape.block_pattern else _recurrent_gemma(shape)
    assert sum(map(torch.numel, model.parameters())) == count_parameters(shape)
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
