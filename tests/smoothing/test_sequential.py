"""The statistics of the sequential test, on simulated votes."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest, norm

from hf_roli import RoliError
from hf_roli.smoothing.sequential import SELECTION_PASSES, SequentialTest


def simulate_test(test, probabilities, radii, labels=None):
    generator, probabilities = np.random.default_rng(0), np.asarray(probabilities)
    next_pass = np.zeros(len(probabilities), dtype=int)

    def count_votes(indices, passes):
        assert (next_pass[indices] == passes.start).all()
        next_pass[indices] = passes.stop
        votes = generator.binomial(len(passes), probabilities[indices])
        return np.stack([votes, len(passes) - votes], axis=1)

    bounds = test.run(count_votes, len(probabilities), radii, labels)
    assert [SELECTION_PASSES + each.passes for each in bounds] == next_pass.tolist()
    return bounds


@pytest.mark.parametrize("probability", [0.55, 0.84, 0.99])
def test_exact_probability_that_any_bound_is_too_large_is_below_failure_probability(probability):
    test = SequentialTest(1.0, failure_probability=0.01, max_passes=3000)
    # The distribution of the votes over the paths on which no bound has been too large.
    mass, previous = np.ones(1), 0
    for passes in test.analysis_passes:
        mass = np.convolve(mass, binom.pmf(range(passes - previous + 1), passes - previous, probability))
        mass[test._compute_radii(np.arange(passes + 1), passes) > norm.ppf(probability)] = 0
        previous = passes
    assert 0.001 < 1 - mass.sum() <= 0.01


def test_without_early_stopping_radius_is_that_of_clopper_pearson():
    (bounds,) = simulate_test(SequentialTest(0.5, early_stopping=False), [0.9], [0.1])
    lower = binomtest(bounds.votes, 100_000, alternative="greater").proportion_ci(0.999).low
    assert (bounds.passes, bounds.radius) == (100_000, pytest.approx(0.5 * norm.ppf(lower)))


def test_early_stopping_saves_passes_and_certifies_nearly_the_same_images():
    probabilities = np.linspace(0, 1, 1000)
    labels = np.zeros(1000, dtype=int)
    fixed, sequential = (
        simulate_test(SequentialTest(0.25, early_stopping=stops), probabilities, [0.25], labels)
        for stops in (False, True)
    )
    counts = [sum(each.is_certified(0, 0.25) for each in bounds) for bounds in (fixed, sequential)]
    assert abs(counts[0] - counts[1]) <= 5
    assert np.mean([SELECTION_PASSES + each.passes for each in sequential]) < 100_000 / 50
    assert sum(each.max_radius < 0.25 * norm.ppf(p) for each, p in zip(sequential, probabilities, strict=True)) <= 3


def test_tie_abstains_and_wrong_class_stops_early():
    tie, wrong, correct = simulate_test(SequentialTest(0.25), [0.5, 0.159, 0.841], [0.25], np.zeros(3, dtype=int))
    assert tie.radius is None and tie.passes < 1300
    assert wrong.class_id == 1 and wrong.radius > 0 and wrong.passes <= 100
    assert correct.passes > 5000


def test_radius_beyond_unanimous_vote_is_refused():
    test = SequentialTest(0.25, max_passes=1000)
    assert simulate_test(test, [1.0], [0.999 * test.max_radius])[0].radius == pytest.approx(test.max_radius)
    with pytest.raises(RoliError, match=r"radius=0.7 cannot be certified.*1,000 passes"):
        test.check_radius("radius", 0.7)
