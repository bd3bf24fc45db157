import pytest

from hf_roli import RoliError
from hf_roli.data.class_names import build_placeholder_labels, match_class_ids

IMAGENET = ["tench, Tinca tinca", "goldfish, Carassius auratus", *(f"class {number}" for number in range(998))]


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (["b", "c"], ["c", "a", "b"], [2, 0]),
        (["crane", "crane"], ["crane", "crane"], [0, 1]),
        (["Goldfish", "tinca_tinca"], IMAGENET, [1, 0]),
        (["n01443537", "n15075141"], IMAGENET, [1, 999]),
        (["n01443537", "n15075141"], ["background", *IMAGENET], [2, 1000]),
        (["crane2", *IMAGENET[1:]], ["background", *IMAGENET], [*range(1, 1001)]),
        (["crane2", *IMAGENET[1:]], IMAGENET, [*range(1000)]),
        ([*IMAGENET[1::-1], *IMAGENET[2:]], IMAGENET, [1, 0, *range(2, 1000)]),
        (["10", "2"], IMAGENET, [10, 2]),
        (["1", "2"], ["2", "1", "0"], [1, 0]),
        (["cat", "dog"], build_placeholder_labels(2), [0, 1]),
        (["LABEL_2"], build_placeholder_labels(3), [2]),
    ],
)
def test_match_class_ids_maps_names_to_model_ids(names, classes, expected):
    assert list(match_class_ids(names, range(len(names)), classes).values()) == expected


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (["cat", "dgo"], ["cat", "dog"], "no class 'dgo'"),
        (["crane"], ["crane", "cat", "crane"], r"several .*class 0.*class 2"),
        (["cat", "dog"], build_placeholder_labels(3), "does not name its 3 classes"),
    ],
)
def test_unknown_or_ambiguous_class_name_raises(names, classes, message):
    with pytest.raises(RoliError, match=message):
        match_class_ids(names, range(len(names)), classes)
