"""The subprocess in which plugins.py tries an installed class. It reads a request on stdin and answers on stdout."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from tiercel.kinds.hosting import build_block, build_optimizer, checked_output, projections_of, require_subclass

_TOKENS = 256
_MATRIX_SIDE = 256
Findings = dict[str, Any]


@contextmanager
def _noting_failure(findings: Findings, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        findings[key] = f"{type(error).__name__}: {error}"[:1000]


def try_block(findings: Findings, block_class: Any, hidden_size: int, options: dict[str, Any]) -> None:
    """Build a block and count its parameters, then measure a forward pass's matmuls and saved activations."""
    block = build_block(block_class, hidden_size, options)
    findings["shapes"] = {name: list(tensor.shape) for name, tensor in block.state_dict().items()}
    findings["weights"] = sum(parameter.numel() for parameter in block.parameters())
    findings["projections"] = sum(weight.numel() for weight in projections_of(block))
    own = {tensor.untyped_storage().data_ptr() for tensor in (*block.parameters(), *block.buffers())}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    with _noting_failure(findings, "failure"):  # it may need a GPU
        x = torch.randn(1, _TOKENS, hidden_size, requires_grad=True)
        buffers = {name: buffer.clone() for name, buffer in block.named_buffers() if name in findings["shapes"]}
        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            checked_output(block(x, torch.arange(_TOKENS)[None]), x)
        findings["updates_buffers"] = not all(block.get_buffer(name).equal(was) for name, was in buffers.items())
        findings["multiplications"] = counter.get_total_flops() / 2 / _TOKENS
        findings["kept_bytes"] = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in own) / _TOKENS


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


def try_optimizer(findings: Findings, optimizer_class: Any, lr: float, options: dict[str, Any]) -> None:
    """Take one step on a matrix, and measure the optimizer's state in bytes per weight."""
    weight = nn.Parameter(torch.randn(_MATRIX_SIDE, _MATRIX_SIDE))
    optimizer = build_optimizer(optimizer_class, weight, lr, options)
    with _noting_failure(findings, "failure"):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        findings["state_bytes"] = _bytes_in(optimizer.state_dict()) / weight.numel()


_TRIALS: dict[str, tuple[Callable[..., None], type]] = {
    "try_block": (try_block, nn.Module),
    "try_optimizer": (try_optimizer, torch.optim.Optimizer),
}


def main() -> None:
    """Run the requested trial, and write its findings as JSON."""
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the plug-in may print
    with suppress(OSError):  # if its options ask for all memory, this process is the one to be killed
        Path("/proc/self/oom_score_adj").write_text("1000")
    name, reference, arguments = json.load(sys.stdin)
    trial, base = _TRIALS[name]
    findings: Findings = {}
    with _noting_failure(findings, "unloadable"):
        found = EntryPoint("", reference, "").load()
        require_subclass(found, base)
        with _noting_failure(findings, "unbuildable"):
            trial(findings, found, **arguments)
    with answer:
        json.dump(findings, answer)
    os._exit(0)  # without waiting for threads that the plug-in has started


if __name__ == "__main__":
    main()
