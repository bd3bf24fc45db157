"""Plot the input gradients of several models on scikit-image's sample photos, one row per model."""

import argparse
from pathlib import Path

import torch
from skimage import data

from hf_roli import load
from hf_roli.reporting.figures import render_image_grid
from hf_roli.reporting.images import convert_to_uint8
from hf_roli.trainer.callbacks.gradient_images import render_input_gradients

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera")
SIZE = (32, 32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--output", type=Path, default=Path("gradients.png"))
    args = parser.parse_args()
    models = [load(name) for name in args.models]
    images = torch.stack([models[0].spec.for_photos(SIZE).pixels(getattr(data, name)()) for name in PHOTOS])
    rows = [render_input_gradients(model, images, model(images).argmax(dim=1)) for model in models]
    args.output.write_bytes(render_image_grid([convert_to_uint8(images), *rows]))


if __name__ == "__main__":
    main()
