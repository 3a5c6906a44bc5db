"""The strategy, sampler, plugin and module in a user's own Trainer."""

import gc
import os
import subprocess
import sys
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import pad
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.support import RAMP_SAMPLES, RAMP_SIZES, ROOT, TINY_MODEL, results, run_job, tiercel_here
from tiercel import (
    MegatronDataSampler,
    MegatronGriffinModel,
    MegatronStrategy,
    MegatronTokenDropCallback,
    load,
)

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

MODEL = {**TINY_MODEL, "vocab_size": 40}
TOKENS = torch.randint(40, (37, 17), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row[:-1], "labels": row[1:]} for row in TOKENS]


@pytest.fixture(autouse=True)
def _own_process_group(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):  # Lightning leaves its port in the environment
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()


class Logged(pl.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append({key: value.item() for key, value in trainer.callback_metrics.items()})

    def __getitem__(self, key):
        return [step.get(key) for step in self.steps]


def trainer_for(sampler=None, callbacks=(), **options):
    sampler = sampler or MegatronDataSampler(16, 2, 16, [4, 4, 48], "cyclic")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(callbacks)}
    strategy, logged = MegatronStrategy(data_sampler=sampler), Logged()
    options = {"max_steps": 10, **quiet, **options}
    return pl.Trainer(accelerator="cpu", strategy=strategy, callbacks=[logged, *callbacks], **options), logged


def test_a_lightning_step_is_an_optimizer_step_and_validation_consumes_nothing():
    trainer, logged = trainer_for(val_check_interval=3, enable_progress_bar=True)
    trainer.fit(MegatronGriffinModel(MODEL), DataLoader(SAMPLES), DataLoader(SAMPLES[:5]))
    assert trainer.global_step == 10
    assert (logged["global_batch_size"], logged["consumed_samples"]) == (RAMP_SIZES, RAMP_SAMPLES)
    assert len(set(logged["val_loss"]) - {None}) == 3


def test_the_world_is_not_bound_to_a_device_which_would_set_up_every_group():
    with mock.patch.object(torch.distributed, "init_process_group", wraps=torch.distributed.init_process_group) as init:
        trainer_for(max_steps=1)[0].fit(MegatronGriffinModel(MODEL), DataLoader(SAMPLES))
    assert set(init.call_args.kwargs) == {"rank", "world_size", "timeout"}


def test_lightnings_checkpoints_and_epochs_do_not_disturb_the_run(tmp_path):
    trainer, straight = trainer_for(
        callbacks=[ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)]
    )
    trainer.fit(MegatronGriffinModel(MODEL), DataLoader(SAMPLES))
    trainer, resumed = trainer_for(limit_train_batches=2)
    trainer.fit(MegatronGriffinModel(MODEL, seed=0), DataLoader(SAMPLES), ckpt_path=tmp_path / "step=5.ckpt")
    assert resumed.steps == straight.steps[5:]


def test_validation_is_the_mean_over_all_tokens_also_from_a_checkpoint(tmp_path):
    model, (trainer, _) = MegatronGriffinModel(MODEL), trainer_for()
    trainer.fit(model, DataLoader(SAMPLES))
    trainer.save_checkpoint(tmp_path / "weights", weights_only=True)
    expected = [{"val_loss": pytest.approx(model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean().item(), rel=1e-6)}]
    assert trainer.validate(model, DataLoader(SAMPLES)) == expected
    fresh = MegatronGriffinModel(MODEL)
    assert trainer_for()[0].validate(fresh, DataLoader(SAMPLES), ckpt_path=tmp_path / "weights") == expected


@pytest.mark.slow
@pytest.mark.parametrize("moe", [None, {"num_experts": 4, "load_balancing": "bias"}])
def test_its_checkpoint_is_loaded_exported_and_trained_on_like_a_jobs(tmp_path, text, moe):
    model, (trainer, _) = MegatronGriffinModel({**MODEL, "vocab_size": 257}, moe=moe), trainer_for()
    trainer.fit(model, DataLoader(SAMPLES))
    trainer.save_checkpoint(saved := tmp_path / "last.ckpt")
    expected = model.eval()(TOKENS)
    torch.distributed.destroy_process_group()
    said = tiercel_here("export", saved, out := tmp_path / "out", "--tokenizer", "bytes").stdout
    assert "exported step 10" in said
    assert_close([load(saved)(TOKENS), load(out)(TOKENS)], [expected] * 2, atol=1e-6, rtol=0)
    keys = ("data.tokenizer=bytes", "train.max_steps=2")
    direct, by_export = (run_job(f"{each}.run", text, f"model={{init_from: {each}}}", *keys) for each in (saved, out))
    assert results(direct) == results(by_export)


@pytest.mark.parametrize("transformed", [False, True])
def test_test_and_predict_see_every_sample_once(transformed):
    model, (trainer, _) = MegatronGriffinModel(MODEL), trainer_for()
    loader = DataLoader(SAMPLES)
    if transformed:
        loader.mode = "predict"
        loader = trainer.strategy.data_sampler.transform_dataloader(loader)
    assert_close(torch.cat(trainer.predict(model, loader)), model(TOKENS[:, :-1]))
    expected = model(TOKENS[:, :-1], labels=TOKENS[:, 1:]).mean().item()
    assert trainer.test(model, DataLoader(SAMPLES)) == [{"test_loss": pytest.approx(expected, rel=1e-6)}]


def test_a_share_collated_to_its_own_length_trains_as_one_padded_to_the_full_length():
    ragged = [{key: row[: 3 + index % 9] for key, row in sample.items()} for index, sample in enumerate(SAMPLES)]

    def losses(kind, length):
        def collate(samples):
            size = length or max(len(sample["labels"]) for sample in samples)
            fill = {"input_ids": 0, "labels": -1}
            return {
                key: torch.stack([pad(s[key], (0, size - len(s[key])), value=fill[key]) for s in samples])
                for key in fill
            }

        trainer, logged = trainer_for(MegatronDataSampler(16, 2, 4, dataloader_type=kind), max_steps=4)
        trainer.fit(MegatronGriffinModel(MODEL), DataLoader(ragged, collate_fn=collate))
        return logged["loss"]

    assert losses("batch", None) == pytest.approx(losses("cyclic", 16), rel=1e-5)


def test_a_single_pass_ends_the_fit():
    trainer, logged = trainer_for(MegatronDataSampler(16, 2, 8, output_log=False), max_steps=99)
    trainer.fit(MegatronGriffinModel(MODEL), DataLoader(SAMPLES))
    assert (trainer.global_step, logged["consumed_samples"]) == (4, [None] * 4)


def test_a_sampler_may_start_in_the_middle():
    sampler = MegatronDataSampler(16, 2, 16, [4, 4, 48], "cyclic", init_consumed_samples=32, init_global_step=6)
    trainer, logged = trainer_for(sampler)
    trainer.fit(MegatronGriffinModel(MODEL), sampler.transform_dataloader(DataLoader(SAMPLES)))
    assert logged["consumed_samples"] == RAMP_SAMPLES[6:]


def test_weights_set_before_the_fit_are_the_ones_that_train():
    model = MegatronGriffinModel(MODEL)
    model(TOKENS)
    model.griffin.embedding.weight.data.zero_()
    trainer, logged = trainer_for(max_steps=1)
    trainer.fit(model, DataLoader(SAMPLES))
    assert logged["loss"] == pytest.approx([torch.tensor(40).log().item()])


def test_forward_gives_logits_or_losses_and_honours_or_refuses_a_mask():
    model, tokens = MegatronGriffinModel(MODEL), TOKENS[:2, :4]
    logits = model(tokens, attention_mask=torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]))
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")
    assert_close(model(tokens, labels=tokens), expected)
    with pytest.raises(ValueError, match="only mark right padding"):
        model(tokens, attention_mask=torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]))


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"precision": "bf16-mixed"}, SAMPLES, "MegatronMixedPrecision"),
        ({"max_steps": -1, "max_epochs": 1}, SAMPLES, "max_steps"),
        ({}, [{"tokens": row} for row in TOKENS], "dict of input_ids, labels"),
        ({}, [{"input_ids": row, "labels": row} for row in TOKENS], r"shape \[17\], not \[16\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, samples, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(**options)[0].fit(MegatronGriffinModel(MODEL), DataLoader(samples))


@pytest.mark.parametrize(("factor", "drops"), [(0.5, True), (-1, False), (None, False)])
def test_the_token_drop_callback(factor, drops):
    trainer, logged = trainer_for(callbacks=[MegatronTokenDropCallback(factor)], max_steps=2)
    trainer.fit(MegatronGriffinModel(MODEL, moe={"num_experts": 4}), DataLoader(SAMPLES))
    assert [rate >= 0.5 if drops else rate == 0 for rate in logged["moe_drop_rate"]] == [True, True]


@pytest.mark.parametrize(
    ("moe", "message"),
    [
        (None, "with experts"),
        ({"num_experts": 4, "dispatcher": "allgather"}, "needs dispatcher alltoall"),
        ({"num_experts": 4, "load_balancing": "sinkhorn"}, "not sinkhorn"),
        ({"num_experts": 4, "capacity_factor": 2}, "set only one"),
    ],
)
def test_the_token_drop_callback_refuses_what_it_cannot_limit(moe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(callbacks=[MegatronTokenDropCallback()])[0].fit(MegatronGriffinModel(MODEL, moe=moe))


def test_the_token_drop_callback_needs_a_capacity_and_the_megatron_strategy():
    with pytest.raises(ValueError, match="0 would drop every token"):
        MegatronTokenDropCallback(0)
    with pytest.raises(TypeError, match="strategy=MegatronStrategy"):
        MegatronTokenDropCallback().setup(pl.Trainer(accelerator="cpu"), MegatronGriffinModel(MODEL), "fit")


@pytest.mark.thorough
@pytest.mark.slow
def test_the_example_script_trains_on_two_processes():
    run = subprocess.run([sys.executable, ROOT / "examples" / "own_trainer.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "after 40 steps and 560 samples" in run.stdout
