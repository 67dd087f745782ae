import numpy as np
import pytest
from scipy.special import ndtr

from lit_vision.experiments.comparison import compute_mean_difference
from lit_vision.experiments.latex import write_latex
from lit_vision.support.errors import InputError
from lit_vision.support.outputs import OutputWriter


@pytest.mark.parametrize(
    ("sample_count", "seed_std", "interaction_std"),
    [(200, 0, 0.3), (200, 0.1, 0.3), (2000, 0.03, 0.1), (2000, 0.15, 0.3)],
)
def test_three_seed_interval_has_nominal_coverage(sample_count, seed_std, interaction_std):
    """Simulate a probit model with effects for the seed, the sample, and the sample in each setting."""
    rng = np.random.default_rng(0)
    intercepts = (1.3, 1.2)
    noise_std = 0.4
    is_covered = []
    true_difference = np.subtract(
        *ndtr(np.divide(intercepts, np.sqrt(1 + interaction_std**2 + noise_std**2 + seed_std**2)))
    )
    for _ in range(1000):
        sample_effects = rng.normal(size=sample_count)
        candidate_scores, baseline_scores = (
            rng.normal(intercept, seed_std, (3, 1)) - rng.normal(sample_effects, interaction_std)
            > rng.normal(0, noise_std, (3, sample_count))
            for intercept in intercepts
        )
        difference = compute_mean_difference(candidate_scores.astype(float), baseline_scores.astype(float))
        is_covered.append(difference.low <= true_difference <= difference.high)
    assert 0.93 <= np.mean(is_covered) <= 0.985


def test_agreement_on_few_samples_gives_a_wide_interval():
    difference = compute_mean_difference(np.ones((1, 20)), np.ones((1, 20)))
    assert (difference.mean, difference.is_significant) == (0, False)
    assert difference.high > 0.1


def test_latex_special_characters_are_escaped(tmp_path):
    write_latex([{"a_b": "\\input{x} 5% & $y^2$ ~#\n"}], tmp_path / "table.tex", OutputWriter("sweep"))
    lines = (tmp_path / "table.tex").read_text(encoding="utf-8").splitlines()
    assert lines[3] == r"a\_b \\"
    assert lines[5] == r"\textbackslash{}input\{x\} 5\% \& \$y\textasciicircum{}2\$ \textasciitilde{}\# \\"


def test_edited_latex_table_requires_overwrite(tmp_path):
    write_latex(
        [{"difference": "-1.00 (-2.00 to +0.50)", "lr": 1e-05}],
        path := tmp_path / "table.tex",
        OutputWriter("sweep"),
    )
    assert "$-$1.00 ($-$2.00 to +0.50) & 1e-05" in path.read_text(encoding="utf-8")
    OutputWriter("sweep").require_replaceable(path)
    path.write_bytes(path.read_bytes() + b"% edited")
    with pytest.raises(InputError, match="--overwrite true"):
        OutputWriter("sweep").require_replaceable(path)
