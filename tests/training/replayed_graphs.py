"""A CPU's stand-in for CUDA graphs, with values: it replays the captured operators on the captured tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a host-device sync under capture"
        result = operator(*args, **(kwargs or {}))
        if self.calls and self.is_part_of_the_last(operator, args):
            return result
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in operator._opname):
            self.calls.append((operator, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))))
        return result

    def is_part_of_the_last(self, operator, args):
        """gloo ends a reduce-scatter, when it is waited for, with a copy from a buffer of its own."""
        last, last_args, *_ = self.calls[-1]
        is_copy = operator is torch.ops.aten.copy_.default and "reduce_scatter" in last._opname
        return is_copy and args[0].data_ptr() == last_args[0].data_ptr()

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, captured in self.calls:
            result = operator(*args, **kwargs)
            for kept, new in zip(tree_leaves(captured), tree_leaves(result), strict=True):
                if isinstance(new, torch.ScriptObject):  # a collective's work
                    new.wait()
                elif isinstance(new, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

    def reset(self):
        self.calls = None


class Pool:
    def capture(self, work):
        with Graph() as graph:
            result = work()
        return graph, result


def install(_rank=None, patch=setattr):
    """Have this process's jobs use these graphs."""
    from tiercel.training import cuda_graphs, job

    patch(cuda_graphs, "_Pool", Pool)
    patch(job, "uses_cuda_graphs", lambda _: True)
