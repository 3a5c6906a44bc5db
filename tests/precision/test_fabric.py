import runpy

import pytest
import torch
from lightning.fabric import Fabric
from torch.testing import assert_close

import tiercel
from tests.support import FIXTURES, ROOT

TOKENS = torch.randint(30, (4, 17), generator=torch.Generator().manual_seed(0))


class Loop:
    def __init__(self, *arguments, lr=1e-3, **settings):
        self.plugin = tiercel.to_fabric(tiercel.MegatronMixedPrecision(*arguments, **settings))
        self.fabric = Fabric(accelerator="cpu", devices=1, plugins=self.plugin)
        model = tiercel.load(FIXTURES / "griffin-tiny").train()
        self.model, self.optimizer = self.fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=lr))
        self.plugin.convert_optimizer(self.optimizer)
        self.state = {"model": self.model, "optimizer": self.optimizer, "precision": self.plugin}

    def steps(self, count):
        losses = []
        for _ in range(count):
            self.fabric.backward(loss := self.model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean())
            self.fabric.clip_gradients(self.model, self.optimizer, max_norm=1.0, error_if_nonfinite=False)
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


@pytest.mark.parametrize(("mode", "settings"), [("bf16", {}), (16, {"fp16_loss_scale": 128})])
def test_updates_too_small_for_half_precision_add_up_in_the_masters(mode, settings):
    def movement(loop):
        weights = list(loop.plugin.main_params(loop.optimizer))
        before = torch.nn.utils.parameters_to_vector(weights)
        loop.steps(3)
        return torch.nn.utils.parameters_to_vector(weights) - before

    exact, mixed = movement(Loop(32, lr=1e-5)), movement(Loop(mode, lr=1e-5, **settings))
    assert mixed.dtype == torch.float32
    assert torch.cosine_similarity(mixed, exact, dim=0) > 0.95
    assert mixed.norm().item() == pytest.approx(exact.norm().item(), rel=0.02)


def test_an_overflow_is_skipped():
    loop = Loop(16)
    assert len(set(loop.steps(3))) == 1
    assert loop.plugin.loss_scale.value == 2**30


def test_a_loop_resumes_bit_for_bit(tmp_path):
    settings = {"fp8": "hybrid", "fp16_initial_loss_scale": 1024, "fp16_loss_scale_window": 2}
    first, second = Loop(16, **settings), Loop(16, **settings)
    first.steps(3)
    first.fabric.save(tmp_path / "state", first.state)
    second.fabric.load(tmp_path / "state", second.state)
    assert_close(second.steps(3), first.steps(3), atol=0, rtol=0)


@pytest.mark.slow
def test_the_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "fabric_loop.py"), run_name="__main__")
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first - 0.5 < 4
