"""Each kind of fault that only CUDA has, planted in a real step."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from benchmarks.step_counts.watch import WrongOnGpu
from tests.cuda.jobs import GRIFFIN, MICRO_BATCHES, assert_only_known_waits, names, run, spec_of
from tiercel.kernels import convolution as convolution_operators
from tiercel.kernels.convolution import convolution
from tiercel.kernels.on_gpu import cross_entropy
from tiercel.training.trainer import GriffinTrainer

SPEC = spec_of(*GRIFFIN, "model.num_layers=1", "model.vocab_size=32000")
NOT_FOR_NCCL = "No backend type associated with device type cpu"
TWO_DEVICES = "Expected all tensors to be on the same device"


def in_forward(fault):
    def plant(_, inputs):
        fault(inputs[0].detach())

    return lambda griffin: griffin.layers["0"].register_forward_pre_hook(plant)


def in_backward(fault):
    def plant(_, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda gradient: (fault(gradient), gradient)[1])

    return lambda griffin: griffin.layers["0"].register_forward_pre_hook(plant)


def test_a_cpu_tensor_in_the_steps_own_collective_fails(monkeypatch):
    """On a first stage nothing but the all-reduce touches the totals, and gloo would take them."""
    build = GriffinTrainer.__init__

    def with_totals_on_the_cpu(trainer, *arguments, **options):
        build(trainer, *arguments, **options)
        trainer.device = torch.device("cpu")

    monkeypatch.setattr(GriffinTrainer, "__init__", with_totals_on_the_cpu)
    with pytest.raises(RuntimeError, match=NOT_FOR_NCCL):
        run(spec_of(*GRIFFIN, "parallel.pipeline=2"))


REFUSED = {
    "all-reduce": (lambda x: dist.all_reduce(torch.zeros(())), NOT_FOR_NCCL),
    "gathered input": (lambda x: dist.all_gather_into_tensor(x.new_empty(8), torch.zeros(1)), "CUDA and dense"),
    "all-to-all's output": (
        lambda x: dist.all_to_all_single(torch.empty(8, dtype=x.dtype), x.new_empty(8)),
        "CUDA and dense",
    ),
    "send": (lambda x: dist.send(torch.zeros(1), 1), NOT_FOR_NCCL),
    "collective with gaps": (lambda x: dist.all_reduce(x[..., ::2]), "contiguous|non-overlapping"),
    "sum": (lambda x: x + torch.ones(x.shape[-1]), TWO_DEVICES),
    "sum into a CPU scalar": (lambda x: torch.zeros(()).add_(x.sum()), TWO_DEVICES),
    "stacked scalar": (lambda x: torch.stack([x.sum(), torch.zeros(())]), TWO_DEVICES),
    "index_select": (lambda x: x.index_select(0, torch.arange(2)), TWO_DEVICES),
    "product of two types": (lambda x: x[0] @ x[0].float().T, "same dtype"),
    "Triton launch": (
        lambda x: convolution(x, x.new_empty(x.shape[2], 4), x[0, 0], torch.zeros(x.shape[:2], dtype=torch.long)),
        "cannot be accessed from Triton",
    ),
    "strides in a launch": (
        lambda x: cross_entropy.measure(x[:, 0], x.new_zeros(len(x)).long(), 0, 1),
        "not contiguous",
    ),
    "grid": (
        lambda x: cross_entropy.differentiate(x.new_empty(1, 2**28), *[x.new_empty(1)] * 4, 0, 1),
        "the null driver refuses",
    ),
}


@pytest.mark.parametrize("plant", [in_forward, in_backward])
@pytest.mark.parametrize(("fault", "message"), REFUSED.values(), ids=REFUSED)
def test_what_a_gpu_would_refuse_fails(fault, message, plant):
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(SPEC, prepare=plant(fault))


def test_an_operator_that_declares_other_shapes_to_the_compiler_fails(monkeypatch):
    monkeypatch.setattr(convolution_operators._forward, "_abstract_fn", lambda x, *_: x.new_empty(x.shape).float())
    with pytest.raises(WrongOnGpu, match=r"tiercel\.convolution.* but declares"):
        run(SPEC)


def repeated(x):
    """ATen reads whether any count is negative, after which it gives up on the null driver's answer."""
    with suppress(RuntimeError):
        x[0].repeat_interleave(x.new_ones(2).long(), dim=0)


WAITS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x[0, 0].tolist(),
    "cpu": lambda x: x[0].cpu(),
    "copy to the host": lambda x: torch.empty(x.shape[1:]).copy_(x[0]),
    "if": lambda x: 1 if x[0].isnan().any() else 0,
    "equal": lambda x: torch.equal(x[0], x[1]),
    "nonzero": lambda x: x[0].nonzero(),
    "mask": lambda x: x[0][x[0] > 0],
    "assignment by mask": lambda x: x[0].clone().__setitem__(x[0] > 0, x.new_zeros(())),
    "unique": lambda x: x[0].long().unique(),
    "repeat_interleave": repeated,
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "blocking copy to the device": lambda x: torch.ones(2).to(x.device),
    "list of indices": lambda x: x[[0, 2]],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize(
    ("fault", "plant"),
    [
        *(pytest.param(fault, in_forward, id=name) for name, fault in WAITS.items()),
        *(pytest.param(WAITS[name], in_backward, id=f"{name}, backward") for name in ("item", "new_tensor")),
    ],
)
def test_a_wait_in_a_micro_batch_fails(fault, plant):
    found = run(SPEC, prepare=plant(fault))
    assert names(found.step, "sync")[fault.__name__] == MICRO_BATCHES
    with pytest.raises(AssertionError, match=rf"new waits \{{'{fault.__name__}': 2\}}"):
        assert_only_known_waits(found, SPEC)


def test_what_a_gpu_takes_without_waiting_passes():
    def harmless(x):
        x * torch.tensor(2.0)
        torch.ones(2).to(x.device, non_blocking=True)
        x.clone()[x > 0] = 0
        x[x.new_zeros(2).long()]
        torch.arange(4).sum().item()

    assert_only_known_waits(run(SPEC, prepare=in_forward(harmless)), SPEC)
