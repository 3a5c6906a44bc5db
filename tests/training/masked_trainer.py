"""Run under torchrun: one step of gradient descent, in which the second rank has no label that counts."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tiercel import MegatronDataSampler, MegatronGriffinModel, MegatronStrategy

TOKENS = torch.randint(40, (4, 9), generator=torch.Generator().manual_seed(0))
FIRST_COUNTED = [2, 9, 7, 9]


def module():
    model = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 40}
    descent = {"lr": 1e6, "eps": 1e6, "betas": [0, 0], "weight_decay": 0, "clip_grad": None, "decay": "constant"}
    return MegatronGriffinModel(model, descent)


if __name__ == "__main__":
    samples = [
        {"input_ids": row[:-1], "labels": row[1:], "loss_mask": torch.arange(1, 9) >= first}
        for row, first in zip(TOKENS, FIRST_COUNTED, strict=True)
    ]
    strategy = MegatronStrategy(data_sampler=MegatronDataSampler(8, 1, 4))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=1, **quiet)
    trainer.fit(module(), DataLoader(samples))
    trainer.save_checkpoint(Path(sys.argv[1], "after"))
    Path(sys.argv[1], "loss").write_text(str(trainer.callback_metrics["loss"].item()))
