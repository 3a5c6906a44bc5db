"""An error's cause comes from its class, and not from words in its message."""

import pytest
import torch
import torch.distributed as dist

from tiercel.errors import RunFailed, WorkersLost, as_failure


def cuda_error(code):
    error = torch.AcceleratorError("CUDA error")
    error.error_code = code
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (dist.DistBackendError("a watchdog has timed out"), WorkersLost),
        (dist.DistNetworkError("the store has gone"), WorkersLost),
        (ConnectionResetError(), WorkersLost),
        (cuda_error(214), WorkersLost),  # uncorrectable ECC
        (cuda_error(700), RunFailed),  # an illegal address, which is a bug
        (RuntimeError("ProcessGroupGloo does not support reduce_scatter"), RunFailed),
        (RuntimeError("Input tensor data type is not supported for NCCL process group"), RunFailed),
        (FileNotFoundError("/data/nccl-docs/connection reset.txt"), RunFailed),
    ],
)
def test_only_a_lost_peer_or_a_faulty_gpu_is_worth_a_restart(error, cause):
    assert type(as_failure(error)) is cause


def _leave_early(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError) as caught:
            dist.all_reduce(torch.zeros(1))
        assert type(as_failure(caught.value)) is WorkersLost, caught.value


@pytest.mark.slow
def test_the_real_gloo_reports_a_lost_peer_as_we_expect(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(_leave_early, (tmp_path / "rendezvous",), nprocs=2)


def test_the_real_allocator_reports_no_memory_as_we_expect():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert str(as_failure(caught.value)).startswith("out of memory")
