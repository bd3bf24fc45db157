"""Compare a zero-shot model's predictions with those of transformers' pipeline.

python benchmarks/zero_shot_agreement.py MODEL my_photos/ [--max_samples 100]
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import pipeline

from hf_roli import load
from hf_roli.data.splits import sample_stratified
from hf_roli.modeling.zero_shot import DEFAULT_PROMPT_TEMPLATE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("photos", type=Path, help="one subdirectory per class")
parser.add_argument("--max_samples", type=int)
options = parser.parse_args()

files = sorted(options.photos.glob("*/*"))
labels = sorted({file.parent.name for file in files})
files = [files[i] for i in sample_stratified([labels.index(file.parent.name) for file in files], options.max_samples)]
classify = pipeline("zero-shot-image-classification", options.model, dtype=torch.float32)
names = [label.replace("_", " ") for label in labels]

# The pipeline would encode the same prompts again for every image.
text_model, outputs = classify.model.text_model, []
text_model.register_forward_hook(lambda _, __, output: None if outputs else outputs.append(copy.copy(output)))
classify(str(files[0]), candidate_labels=names, hypothesis_template=DEFAULT_PROMPT_TEMPLATE)
text_model.forward = lambda **_: copy.copy(outputs[0])

rankings = classify([*map(str, files)], candidate_labels=names, hypothesis_template=DEFAULT_PROMPT_TEMPLATE)
expected = [labels[names.index(ranking[0]["label"])] for ranking in rankings]
actual = [each["label"] for each in load(options.model, labels=labels).to(classify.device).predict(files)]
equal_count = sum(first == second for first, second in zip(actual, expected, strict=True))
correct_count = sum(label == file.parent.name for label, file in zip(actual, files, strict=True))
print(f"{equal_count} of {len(files)} predictions equal the pipeline's; {correct_count} are correct.")
