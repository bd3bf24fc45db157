from datasets import ClassLabel
from huggingface_hub import ModelCard

from hf_roli import load
from tests import tiny


def test_class_names_are_escaped(backbone, tmp_path):
    names = ["<script>alert(1)</script>", "a | b\n# c", "[é](http://example.com)"]
    images = tiny.make_color_dataset().cast_column("label", ClassLabel(names=names))
    trainer = tiny.make_trainer(backbone(), tmp_path, train=images)
    trainer.save_model()
    trainer.evaluate_robustness(images, level="pgd")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in report and "&lt;script&gt;alert(1)" in report
    card = ModelCard.load(tmp_path / "README.md")
    assert r"\<script\>alert(1)\</script\>, a \| b \# c, \[é\](http\://example.com)" in card.text
    assert card.data.pipeline_tag == "image-classification"
    assert load(tmp_path).labels == names
