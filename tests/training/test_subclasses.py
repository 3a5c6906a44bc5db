"""A subclass of the module overrides Lightning's hooks, and works or is told what to do."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from tests.training.test_own_trainer import MODEL, SAMPLES, _own_process_group, pytestmark, trainer_for  # noqa: F401
from tiercel import MegatronDataSampler, MegatronGriffinModel, MegatronMixedPrecision


def fit(*arguments, options=None, **members):
    model = type("Mine", (MegatronGriffinModel,), members)(MODEL, *arguments)
    trainer, logged = trainer_for(MegatronDataSampler(16, 2, 4), max_steps=3, val_check_interval=2, **options or {})
    trainer.fit(model, DataLoader(SAMPLES), DataLoader(SAMPLES[:3]))
    return model, logged


def test_any_hook_may_be_overridden_without_super():
    called = set()
    hooks = """setup teardown configure_model on_fit_start on_train_start on_train_batch_start on_train_batch_end
        on_train_epoch_start on_train_epoch_end on_validation_epoch_start on_validation_epoch_end on_before_zero_grad
        on_before_backward on_after_backward on_before_optimizer_step""".split()  # noqa: SIM905
    _, logged = fit(**{hook: lambda *_, hook=hook, **__: called.add(hook) for hook in hooks})
    assert (called, logged.steps) == (set(hooks), fit()[1].steps)
    assert logged["val_loss"][-1] > 0


def test_steps_and_the_optimizer_may_be_wrapped():
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        return MegatronGriffinModel.training_step(self, batch, batch_idx)

    def optimizer_step(self, epoch, index, optimizer, closure):
        for group in optimizer.param_groups:
            group["lr"] *= 2
        optimizer.step(closure=closure)

    _, logged = fit(
        {"lr": 0.01, "name": "muon"},
        training_step=training_step,
        optimizer_step=optimizer_step,
        validation_step=lambda self, batch, batch_idx: MegatronGriffinModel.validation_step(self, batch, batch_idx),
        configure_optimizers=lambda self: {"optimizer": MegatronGriffinModel.configure_optimizers(self)},
    )
    assert (logged["index"], logged["loss"]) == ([0, 1, 2], fit({"lr": 0.02, "name": "muon"})[1]["loss"])


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize(("precision", "within"), [("32", 1e-6), ("16-mixed", 3e-3)])
def test_hooks_see_true_gradients_and_may_change_them(hook, precision, within):
    seen, plain = [], MegatronGriffinModel(MODEL, {"weight_decay": 0})
    plain(**default_collate(SAMPLES[:4])).mean().backward()

    def look(self, *_):
        seen.append([parameter.grad.clone() for parameter in self.parameters()])
        self.griffin.final_norm.weight.grad = None

    settings = {"fp16_loss_scale": 64} if precision != "32" else {}
    model, _ = fit(options={"plugins": MegatronMixedPrecision(precision, **settings)}, **{hook: look})
    assert_close(seen[0], [parameter.grad for parameter in plain.parameters()], atol=within, rtol=0)
    assert (model.griffin.final_norm.weight.any(), model.griffin.layers["0"].mlp_norm.weight.any()) == (False, True)


def _scheduled(self):
    optimizer = MegatronGriffinModel.configure_optimizers(self)
    return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.parametrize(
    ("member", "override", "cure"),
    [
        ("configure_optimizers", lambda self: torch.optim.SGD(self.parameters()), "group tiercel.optimizers"),
        ("configure_optimizers", _scheduled, "set the optimizer's schedule keys"),
        ("training_step", lambda self, batch: self(batch["input_ids"]), "batch.micro_batches"),
        ("training_step", lambda self, batch: self(**batch.micro_batches[0]).mean(), r"super\(\).training_step"),
        ("optimizer_step", lambda *_: None, r"super\(\).optimizer_step"),
        ("backward", lambda *_: None, "use on_before_backward"),
        ("configure_gradient_clipping", lambda *_: None, "clip_grad"),
    ],
)
def test_what_cannot_work_names_what_does(member, override, cure):
    with pytest.raises(TypeError, match=cure):
        fit(**{member: override})


def test_a_forward_pass_or_weights_that_would_not_train_are_pointed_out():
    def setup(self, stage):
        self.head = torch.nn.Linear(2, 2)

    with pytest.warns(UserWarning, match=r"go through Mine\.forward; .*group tiercel\.blocks"):
        fit(forward=lambda *_: None)
    with pytest.raises(TypeError, match=r"Mine\.head\.weight would be neither trained nor saved"):
        fit(setup=setup)
