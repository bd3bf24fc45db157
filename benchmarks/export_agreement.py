"""Count the photos on which a run's exports predict the same class as `hf_roli.load`.

Each export is used as its users would: through `pipeline`, or through onnxruntime with the files beside the model.

    python benchmarks/export_agreement.py RUN PHOTOS --transformers plain --onnx onnx --original PRODUCTION
"""

import argparse
import json
import random
from pathlib import Path

import onnxruntime
from scipy.special import softmax
from transformers import AutoConfig, AutoImageProcessor, pipeline
from transformers.image_utils import load_image

import hf_roli
from hf_roli.data.readers.files import list_image_files


def predict_with_pipeline(directory, files):
    classify = pipeline("image-classification", str(directory), device="cpu")
    predictions = [classify(str(file), top_k=1)[0] for file in files]
    return list_labels(classify.model.config), [(each["label"], each["score"]) for each in predictions]


def predict_with_onnxruntime(directory, files, batch_size=16):
    labels = json.loads((directory / "labels.json").read_bytes())
    processor = AutoImageProcessor.from_pretrained(directory)
    session = onnxruntime.InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])
    predictions = []
    for start in range(0, len(files), batch_size):
        images = [load_image(str(file)) for file in files[start : start + batch_size]]
        pixels = processor(images, return_tensors="pt")["pixel_values"]
        scores = softmax(session.run(["logits"], {"pixels": pixels.numpy()})[0], axis=1)
        predictions += [(labels[row.argmax()], float(row.max())) for row in scores]
    return labels, predictions


def list_labels(config):
    return [config.id2label[index] for index in range(config.num_labels)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--transformers", type=Path, help="The output of export.")
    parser.add_argument("--onnx", type=Path, help="The output of export --format onnx.")
    parser.add_argument("--original", help="The model whose class ids are expected. Default: the run.")
    parser.add_argument("--count", type=int, default=200, help="The size of a random sample of the photos.")
    args = parser.parse_args()
    files = sorted(list_image_files(args.photos))
    files = random.Random(0).sample(files, min(args.count, len(files)))
    model = hf_roli.load(args.run)
    expected = model.predict(files)
    expected_labels = list_labels(AutoConfig.from_pretrained(args.original)) if args.original else model.labels
    for directory, predict in ((args.transformers, predict_with_pipeline), (args.onnx, predict_with_onnxruntime)):
        if directory is not None:
            labels, actual = predict(directory, files)
            pairs = list(zip(actual, expected, strict=True))
            row = {
                "export": str(directory),
                "same_class_ids": labels == expected_labels,
                "photo_count": len(files),
                "agreement_count": sum(label == each["label"] for (label, _), each in pairs),
                "max_score_difference": max(abs(score - each["score"]) for (_, score), each in pairs),
            }
            print(json.dumps(row))


if __name__ == "__main__":
    main()
