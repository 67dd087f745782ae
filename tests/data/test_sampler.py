import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lit_vision.callbacks.hard_example_mining import HardExampleMining
from lit_vision.data.sampler import PADDING, EvalSampler, TrainSampler


def draw_epoch(sample_count, batch_size, start=(0, 0), accumulation_steps=1, seed=0, **options):
    sampler = TrainSampler(
        np.arange(sample_count), batch_size, accumulation_steps, seed, lambda: start, **options
    )
    return [list(zip(batch.indices, batch.seeds, strict=True)) for batch in sampler]


def get_indices(batches):
    return [index for batch in batches for index, _ in batch]


@given(st.integers(1, 50), st.integers(1, 12))
def test_epoch_covers_every_sample_in_full_batches(sample_count, batch_size):
    batches = draw_epoch(sample_count, batch_size)
    assert set(get_indices(batches)) == set(range(sample_count))
    assert {len(batch) for batch in batches} == {batch_size}
    assert len(get_indices(batches)) < sample_count + batch_size


def test_order_depends_on_seed_and_epoch():
    orders = [
        get_indices(draw_epoch(40, 8, (epoch, 0), seed=seed))
        for epoch, seed in [(0, 0), (0, 0), (1, 0), (0, 1)]
    ]
    assert orders[0] == orders[1]
    assert len({tuple(order) for order in orders}) == 3


def test_hard_example_mining_draws_every_sample_before_preferring_high_losses():
    mining = HardExampleMining(0.25, 80)
    drawn_indices = []
    for epoch in range(4):
        indices = get_indices(draw_epoch(80, 10, (epoch, 0), selector=mining))
        drawn_indices += indices
        mining.losses[indices] = indices
    assert sorted(drawn_indices) == list(range(80))
    later_epochs = [
        set(get_indices(draw_epoch(80, 10, (epoch, 0), selector=mining))) for epoch in range(4, 200)
    ]
    assert {len(indices) for indices in later_epochs} == {20}
    assert set.intersection(*later_epochs) == set(range(63, 80))
    assert set.union(*later_epochs) == set(range(80))


def test_sampler_resumes_mid_epoch():
    assert draw_epoch(40, 8, (3, 2)) == draw_epoch(40, 8, (3, 0))[2:]


@given(st.integers(1, 50))
def test_ranks_and_accumulation_partition_the_same_batches(sample_count):
    full_batches = draw_epoch(sample_count, 6)
    shards = [draw_epoch(sample_count, 6, rank=rank, world_size=3) for rank in range(3)]
    merged_batches = [set().union(*rank_batches) for rank_batches in zip(*shards, strict=True)]
    assert merged_batches == [set(batch) for batch in full_batches]
    micro_batches = draw_epoch(sample_count, 3, accumulation_steps=2)
    pairs = zip(micro_batches[::2], micro_batches[1::2], strict=True)
    assert [first + second for first, second in pairs] == full_batches


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5))
def test_eval_sampler_yields_each_sample_once_and_equal_batch_counts_per_rank(
    sample_count, batch_size, world_size
):
    samplers = [
        EvalSampler(np.arange(sample_count), batch_size, rank, world_size) for rank in range(world_size)
    ]
    drawn_indices = [index for sampler in samplers for batch in sampler for index in batch.indices]
    assert [index for index in drawn_indices if index != PADDING] == list(range(sample_count))
    assert len({len(sampler) for sampler in samplers}) == 1
    # Padding is minimal, because a custom metric would count it.
    assert drawn_indices.count(PADDING) == max(0, world_size - sample_count)
