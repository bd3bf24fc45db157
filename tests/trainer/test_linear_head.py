import tracemalloc

import torch

from hf_roli.trainer.optim.linear_head import fit_linear_head


def test_head_for_thousands_of_classes_allocates_no_images_by_classes_array():
    generator, class_count = torch.Generator().manual_seed(0), 4000
    centers, labels = torch.randn(class_count, 32, generator=generator), torch.arange(6 * class_count) % class_count
    features = centers[labels] + 0.3 * torch.randn(len(labels), 32, generator=generator)
    tracemalloc.start()
    weight, bias = fit_linear_head(features, labels, class_count + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(labels) * class_count
    probabilities = (centers[:200].double() @ weight.T + bias).softmax(dim=1)
    assert torch.equal(probabilities.argmax(dim=1), labels[:200]) and probabilities.diagonal().median() > 0.3
