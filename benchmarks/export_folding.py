"""Compare a model that downsamples behind the attack with its export, run through transformers' pipeline.

    python benchmarks/export_folding.py --model timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k --dataset photos/

The model keeps its own head. It is exported with a processor that resizes in one step and, if the family allows it,
with the downsampling folded into the patch embedding.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import pipeline

from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.downsampling import fold_downsampling, set_input_size
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.loading import get_labels, load_model, read_pixel_spec
from hf_roli.runs.weights import save_weights


def compute_pipeline_logits(model, spec, files):
    """Save the model as an export does, and classify the files with the upstream pipeline."""
    with tempfile.TemporaryDirectory() as directory:
        save_weights(model, Path(directory))
        spec.to_processor().save_pretrained(directory)
        classify = pipeline("image-classification", directory, device="cpu")
        return torch.cat([classify.forward(classify.preprocess(str(file))).logits for file in files])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True, type=Path)
    parser.add_argument("--input_size", type=int, default=112)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    files = sorted(options.dataset.rglob("*.jpg"))
    files = files[:: max(len(files) // options.count, 1)][: options.count]
    model = load_model(options.model)
    spec = read_pixel_spec(model)
    spec = set_input_size(model, spec.for_photos(spec.input_size), options.input_size)
    resize_model(model, options.input_size)
    classifier = Classifier(model, spec, get_labels(model))
    expected = torch.cat([classifier(spec.pixels(file)[None]) for file in files])
    exports = {"one-step processor": compute_pipeline_logits(model, spec, files)}
    if spec.block_count > 1:
        exports["folded"] = compute_pipeline_logits(model, fold_downsampling(model, spec), files)
    print(f"{len(files)} photos; the logits' standard deviation is {expected.std():.2f}")
    for name, actual in exports.items():
        errors, equal_count = (actual - expected).abs(), (actual.argmax(1) == expected.argmax(1)).sum()
        print(f"{name}: logit difference mean {errors.mean():.4f}, max {errors.max():.4f}; {equal_count} equal labels")


if __name__ == "__main__":
    main()
