from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.support import RAMP_SAMPLES
from tiercel import MegatronDataSampler
from tiercel.data.steps import Step


def batches(sampler, size, count=None, mode="train", **options):
    loader = DataLoader(range(size))
    loader.mode = mode
    return [batch.tolist() for batch in islice(sampler.transform_dataloader(loader, **options), count)]


def test_counts_follow_the_ramp_from_wherever_it_starts():
    sampler = MegatronDataSampler(8, 2, 16, [4, 4, 48])
    assert [sampler.compute_consumed_samples(steps) for steps in range(11)] == [0, *RAMP_SAMPLES]
    assert (sampler.current_global_batch_size, sampler.num_microbatches) == (4, 2)
    resumed = MegatronDataSampler(8, 2, 16, [4, 4, 48], init_consumed_samples=32, init_global_step=6)
    assert [resumed.compute_consumed_samples(steps) for steps in range(5)] == RAMP_SAMPLES[5:]
    assert (resumed.current_global_batch_size, resumed.num_microbatches) == (12, 6)


def test_single_trains_on_whole_batches_in_order():
    sampler = MegatronDataSampler(8, 2, 4)
    assert batches(sampler, 11) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert len(sampler.transform_dataloader(DataLoader(range(11)))) == 4


def test_cyclic_trains_on_every_sample_of_every_epoch():
    order = [n for batch in batches(MegatronDataSampler(8, 2, 4, dataloader_type="cyclic"), 7, 7) for n in batch]
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7))
    assert order[:7] != order[7:]


def test_batch_gives_cyclics_samples_a_step_at_a_time():
    cyclic, whole = (batches(MegatronDataSampler(8, 2, 4, dataloader_type=kind), 7, 4) for kind in ("cyclic", "batch"))
    assert whole[:2] == [cyclic[0] + cyclic[1], cyclic[2] + cyclic[3]]


@pytest.mark.parametrize("kind", ["single", "cyclic"])
@pytest.mark.parametrize(("at_creation", "at_transform"), [(8, 0), (0, 8), (8, 8)])
def test_a_resume_offset_applies_once(kind, at_creation, at_transform):
    whole = batches(MegatronDataSampler(8, 2, 4, dataloader_type=kind), 30, 14)
    sampler = MegatronDataSampler(8, 2, 4, dataloader_type=kind, init_consumed_samples=at_creation)
    assert batches(sampler, 30, 10, consumed_samples=at_transform) == whole[4:]


@pytest.mark.parametrize("mode", ["validation", "test", "predict"])
def test_evaluation_starts_at_zero_and_keeps_the_incomplete_batch(mode):
    sampler = MegatronDataSampler(8, 2, 4, dataloader_type="cyclic", init_consumed_samples=4)
    assert batches(sampler, 7, mode=mode) == [[0, 1], [2, 3], [4, 5], [6]]


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 4), st.integers(1, 7))
def test_ranks_share_the_same_micro_batches_whatever_their_number(first, count, size, ranks):
    step = Step(first, count * size, size)
    shares = [list(step.share(rank, ranks)) for rank in range(ranks)]
    assert {len(share) for share in shares} == {step.rounds(ranks)}
    real = [batch for rank, share in enumerate(shares) for batch in share[: step.real_rounds(rank, ranks)]]
    assert sorted(real, key=lambda batch: batch.start) == list(step.share(0, 1))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="rampup_batch_size"):
        MegatronDataSampler(8, 2, 16, [4, 8, 48])
    with pytest.raises(ValueError, match=r"dataloader\.mode is 'valid'"):
        batches(MegatronDataSampler(8), 9, mode="valid")
