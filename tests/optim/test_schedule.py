import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_vision.optim.schedule import compute_lr_multiplier


def test_cosine_schedule_warms_up_and_decays_to_the_final_multiplier():
    multipliers = [compute_lr_multiplier(step, 13, warmup=0.3, final_multiplier=0.1) for step in range(13)]
    assert multipliers[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert multipliers[8] == pytest.approx(0.55)
    assert multipliers[-1] == pytest.approx(0.1)


def test_linear_schedule_warms_up_and_decays_to_zero():
    multipliers = [compute_lr_multiplier(step, 7, 0.25, 0.0, "linear") for step in range(7)]
    assert multipliers == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]


@given(st.integers(1, 300), st.floats(0, 1))
def test_schedule_of_any_length_reaches_the_peak_and_stays_positive(total_steps, warmup):
    multipliers = [
        compute_lr_multiplier(step, total_steps, warmup, final_multiplier=0.01) for step in range(total_steps)
    ]
    assert max(multipliers) == pytest.approx(1)
    assert min(multipliers) > 0
