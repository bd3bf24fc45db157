"""The prediction job. It imports nothing that only training or evaluation needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from hf_roli.data.readers.files import list_image_files
from hf_roli.data.signatures import check_images_readable
from hf_roli.options.evaluation import PredictOptions
from hf_roli.runs.loading import load
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.utils.devices import get_default_device
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger

_PREDICTION_BATCH_SIZE = 32


def run_prediction(options: PredictOptions) -> Iterator[dict[str, object]]:
    """Classify image files, after checking that all of them can be decoded.

    Args:
        options: The job's options.

    Yields:
        The `image` path, `label` and `score` of each image and, from a smoothed classifier, its `radius`.
    """
    files: list[Path] = []
    for path in options.images:
        if not path.exists():
            raise RoliError(f"{path} does not exist. Check the path.")
        if not (found := list_image_files(path) if path.is_dir() else [path]):
            raise RoliError(f"{path} holds no images. Pass image files or a directory that contains some.")
        files += found
    check_images_readable(files)
    model = load(
        options.model,
        labels=options.labels,
        prompt_template=options.prompt_template,
        smoothed=options.smoothed,
        certificate=options.certificate,
    ).to(get_default_device())
    predict: Callable[..., Sequence[Mapping[str, object]]] = model.predict
    if isinstance(model, SmoothedClassifier):
        logger.info(f"Predicting with the smoothed classifier: sigma {model.sigma:g}, in {model.precision}.")
        model.seed, predict = options.seed, partial(model.predict, radius=options.radius or 0.0)
    elif options.radius is not None:
        raise RoliError(f"--radius {options.radius} requires a smoothed classifier. Pass --smoothed or --certificate.")
    for start in range(0, len(files), _PREDICTION_BATCH_SIZE):
        batch = files[start : start + _PREDICTION_BATCH_SIZE]
        for file, prediction in zip(batch, predict(batch, _PREDICTION_BATCH_SIZE), strict=True):
            yield {"image": str(file), **prediction}
