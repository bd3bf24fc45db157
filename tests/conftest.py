import gc
import logging
import os
from unittest.mock import patch

# The suite needs no network.
os.environ["HF_HUB_OFFLINE"] = "1"
# The mock Hub is local, and a very large inherited timeout overflows in the HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

from hf_roli.trainer.objectives import OBJECTIVES
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")
# Tiny models gain nothing from a second thread.
torch.set_num_threads(1)


def pytest_collection_finish():
    # Every run collects garbage several times, and would walk through all the imported libraries each time.
    gc.freeze()


def pytest_unconfigure():
    # Triton would report its frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """Returns the directory of a family's tiny model."""
    root = tmp_path_factory.mktemp("backbones")

    def get_directory(family="vit"):
        if not (root / family).exists():
            tiny.save_backbone(tiny.CONFIGS[family](), root / family)
        return root / family

    return get_directory


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """An image directory with no splits."""
    return tiny.write_image_directory(tmp_path_factory.mktemp("photos"), tiny.make_color_dataset(45, seed=309))


@pytest.fixture(scope="module", autouse=True)
def skip_plot_rendering(request):
    """Every saved run has plots, and drawing them takes as long as a tiny run. The reports' own tests do draw."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.path.parent.name != "reporting":
            monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(b"undrawn"))
        yield


@pytest.fixture(scope="session", autouse=True)
def shorten_run_setup():
    """On a tiny model, the search for the max tolerated eps would take longer than the training."""
    with patch("hf_roli.trainer.head_init.probe.PGD_STEPS", 3):
        yield


@pytest.fixture(autouse=True)
def restore_objectives():
    """A test or a snippet of the manual may register one."""
    with patch.dict(OBJECTIVES):
        yield


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("hf_roli")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
