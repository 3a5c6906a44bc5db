"""A Griffin in a Fabric loop of your own, in FP8 against fp32 master weights. It learns this file."""

from pathlib import Path

import torch
from lightning.fabric import Fabric

import tiercel

if __name__ == "__main__":
    precision = tiercel.to_fabric(tiercel.MegatronMixedPrecision("bf16-mixed", fp8="hybrid"))
    fabric = Fabric(accelerator="cpu", devices=1, plugins=precision)
    shape = {"num_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 256}
    model = fabric.setup(tiercel.MegatronGriffinModel(shape))
    optimizer = fabric.setup_optimizers(precision.convert_optimizer(torch.optim.AdamW(model.parameters(), lr=3e-3)))

    samples = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 65, 64)
    for step in range(1, 31):
        batch = fabric.to_device(samples[torch.randint(len(samples), (8,))])
        loss = model(batch[:, :-1], labels=batch[:, 1:]).mean()
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            fabric.print(f"step {step}: loss {loss.item():.2f}")
