import json
from dataclasses import asdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack.autopgd_base import L1_projection

from hf_roli import RoliError, ThreatModel
from hf_roli.attacks.norms import NORMS
from hf_roli.attacks.threat_models import complete_threat_model

threats = st.builds(ThreatModel, st.sampled_from(list(NORMS)), st.floats(0, 0.9))


@given(threats, st.integers(0, 1000))
def test_projection_is_contained_and_idempotent(threat, seed):
    generator = torch.Generator().manual_seed(seed)
    clean = torch.rand(4, 3, 8, 8, generator=generator)
    distant = clean + torch.randn(4, 3, 8, 8, generator=generator)
    projected = threat.project(distant, clean)
    assert not threat.contains(distant, clean).any()
    assert threat.contains(projected, clean).all()
    torch.testing.assert_close(threat.project(projected, clean), projected)


def test_image_outside_eps_or_pixel_range_is_not_contained():
    threat, clean = ThreatModel("linf", 8 / 255), torch.full((4, 3, 2, 2), 0.5)
    clean[2] = 1.0
    perturbations = torch.tensor([8 / 255, 8.01 / 255, 1 / 255, torch.nan]).view(4, 1, 1, 1)
    assert threat.contains(clean + perturbations, clean).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("norm", "eps", "expected"),
    [("linf", "8/255", 8 / 255), ("linf", None, 8 / 255), ("l2", None, 0.5), ("l2", "3", 3), ("patch", "3%", 0.03)],
)
def test_parse_accepts_fractions_and_defaults(norm, eps, expected):
    assert ThreatModel.parse(norm, eps) == ThreatModel(norm, expected)


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [
        ("linf", 8, "8/255"),
        ("linf", "1/0", "fraction"),
        ("l2", -1, "zero or more"),
        ("l2", "nan", "finite"),
        ("l0", 1, "linf, l2, l1, patch"),
        ("patch", 2, "Did you mean 2/100"),
        ("l2+l2", None, "different norms"),
        ("linf+l2", 0.1, "Each norm takes one eps"),
        ("linf+l2", [0.1, 0], "more than zero"),
    ],
)
def test_invalid_threat_model_is_rejected(norm, eps, message):
    with pytest.raises(RoliError, match=message):
        ThreatModel.parse(norm, eps)


@pytest.mark.parametrize("norm", NORMS)
def test_linear_maximum_reaches_eps_and_diameter_spans_pixel_range(norm):
    gradient, clean = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.full((4, 3, 8, 8), 0.5)
    threat = ThreatModel(norm, 0.25)
    distances = threat.compute_distance(threat.geometry.maximize_linear(gradient, clean, threat.eps), clean)
    torch.testing.assert_close(distances, torch.full((4,), 0.25))
    assert threat.geometry.compute_diameter(192) == pytest.approx(
        threat.compute_distance(2 * clean, 0 * clean)[0].item()
    )


@pytest.mark.parametrize(("norm", "eps"), [("l1", 0.1), ("l1", 12.0), ("l2", 0.05), ("l2", 0.5)])
def test_dense_perturbation_of_a_large_flat_image_survives_rounding(norm, eps):
    clean = torch.linspace(0.1, 0.9, 8).view(8, 1, 1, 1).expand(8, 3, 224, 224)
    threat = ThreatModel(norm, eps)
    sanitized = threat.sanitize(clean + 0.05, clean)
    assert threat.contains(sanitized, clean).all() and (threat.compute_distance(sanitized, clean) > 0.8 * eps).all()


@given(st.floats(0.1, 30), st.integers(0, 1000))
def test_l1_projection_matches_pyautoattack(eps, seed):
    generator = torch.Generator().manual_seed(seed)
    clean, noise = torch.rand(2, 3, 8, 8, generator=generator), torch.randn(2, 3, 8, 8, generator=generator)
    expected = clean + noise + L1_projection(clean, noise, eps)
    torch.testing.assert_close(ThreatModel("l1", eps).project(clean + noise, clean), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changed", "is_contained"),
    [([(0, 0), (2, 2)], True), ([(5, 9), (7, 11)], True), ([(0, 0), (0, 3)], False), ([(0, 5), (7, 5)], False)],
)
def test_patch_is_one_square_of_at_most_eps_of_the_area(changed, is_contained):
    threat, clean = ThreatModel("patch", 0.16), torch.full((1, 3, 8, 12), 0.5)
    adversarial = clean.clone()
    for row, column in changed:
        adversarial[0, 1, row, column] = 1.0
    assert threat.describe((8, 12)) == "patch 16% (3 x 3 px)"
    assert threat.contains(adversarial, clean).item() == is_contained
    assert torch.equal(threat.sanitize(adversarial, clean), adversarial) == is_contained


@pytest.mark.parametrize(
    ("norm", "eps"),
    [(["l1", "linf"], [12, "8/255"]), ("l1+linf", "12, 8/255"), ("linf,l1", None), (("linf", "l1"), (8 / 255, 12.0))],
)
def test_union_has_one_form_in_any_order_and_survives_storage(norm, eps):
    union = ThreatModel.parse(norm, eps)
    assert union.members == (ThreatModel("linf", 8 / 255), ThreatModel("l1", 12))
    assert str(union) == "the union of L-inf 8/255 and L1 12"
    assert ThreatModel.parse(**json.loads(json.dumps(asdict(union)))) == union


def test_union_contains_each_member_but_not_their_sum():
    union, clean = ThreatModel.parse("linf+l1", [0.1, 0.5]), torch.full((4, 3, 4, 4), 0.25)
    candidates = clean.clone()
    candidates[[0, 2]] += 0.1
    candidates[[1, 2], 0, 0, 0] += 0.5
    candidates[3] = torch.nan
    assert union.contains(candidates, clean).tolist() == [True, True, False, False]
    sanitized = union.sanitize(candidates, clean)
    torch.testing.assert_close(sanitized[:2], candidates[:2])
    assert union.contains(sanitized, clean).all()


def test_unset_norm_and_eps_come_from_training():
    trained = [ThreatModel.parse("linf+l1", ["4/255", 6])]
    assert complete_threat_model(None, None, trained) == trained[0]
    assert complete_threat_model(["l1", "patch"], None, trained) == ThreatModel.parse("l1+patch", [6, 0.02])
    with pytest.raises(RoliError, match="different threat models"):
        complete_threat_model("l1", None, [*trained, ThreatModel("l1", 12)])


@pytest.mark.parametrize(
    ("norm", "eps", "label"),
    [("linf", 4 / 255, "L-inf 4/255"), ("l2", 0.5, "L2 0.5"), ("l1", 12, "L1 12"), ("patch", 0.02, "patch 2%")],
)
def test_stored_form_and_label(norm, eps, label):
    assert asdict(ThreatModel(norm, eps)) == {"norm": norm, "eps": eps}
    assert str(ThreatModel(norm, eps)) == label
