"""Tiercel's strategy, sampler, precision plugin and token drop in a Trainer of your own. It learns this file."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

import tiercel

SEQ_LEN = 64

if __name__ == "__main__":
    text = torch.tensor(list(Path(__file__).read_bytes()))
    samples = [{"input_ids": row[:-1], "labels": row[1:]} for row in text.unfold(0, SEQ_LEN + 1, SEQ_LEN)]

    sampler = tiercel.MegatronDataSampler(
        SEQ_LEN, micro_batch_size=4, global_batch_size=16, rampup_batch_size=[8, 8, 80], dataloader_type="cyclic"
    )
    model = tiercel.MegatronGriffinModel(
        {"num_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 256},
        optimizer={"lr": 3e-3, "warmup_steps": 5},
        moe={"num_experts": 4, "ffn_hidden_size": 96},
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=tiercel.MegatronStrategy(data_sampler=sampler),
        plugins=tiercel.MegatronMixedPrecision("bf16-mixed"),
        callbacks=[tiercel.MegatronTokenDropCallback(moe_expert_capacity_factor=1.25)],
        max_steps=40,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(samples))
    if trainer.is_global_zero:
        loss, consumed = (trainer.callback_metrics[key] for key in ("loss", "consumed_samples"))
        print(f"loss {loss:.2f} after {trainer.global_step} steps and {consumed:.0f} samples")
