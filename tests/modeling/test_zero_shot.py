"""CLIP and SigLIP as zero-shot classifiers."""

import json
import shutil
import string
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hf_roli import (
    AdversarialTrainingArguments,
    PretextTrainer,
    PretrainingArguments,
    RoliError,
    certify,
    evaluate_robustness,
    load,
    prepare_model,
)
from hf_roli.cli.main import main
from hf_roli.modeling.encoders import Encoder
from hf_roli.modeling.zero_shot import build_prompts
from hf_roli.runs.directory import PUBLIC_FILES
from hf_roli.runs.export import export_run
from hf_roli.trainer.pretext.zero_shot import ZeroShotEmbedding
from tests import tiny
from tests.modeling.test_conversion import rename_keys
from tests.trainer.test_failures import interrupt_command

TEMPLATE = "my {} one"
FAST = ["--max_steps", "2", "--bf16", "false", "--disable_tqdm", "true", "--eps", "2/255", "--warmup_steps", "0"]
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_zero_shot_model(model_type, directory):
    vocabulary = {token: index for index, token in enumerate(["<pad>", *string.ascii_lowercase, ".", "<eos>"])}
    tokenizer, eos_id = Tokenizer(models.BPE(vocabulary, [])), len(vocabulary) - 1
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", eos_id)])
    hf.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    text = {"vocab_size": len(vocabulary), "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 0}
    towers = {"text_config": _TOWER | text | {"eos_token_id": eos_id}}
    towers["vision_config"] = _TOWER | {"image_size": tiny.SIZE, "patch_size": 4}
    torch.manual_seed(0)
    if model_type == "clip":
        model = hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=12))
        processor = hf.CLIPImageProcessor(size={"shortest_edge": tiny.SIZE}, crop_size=tiny.SIZE)
    else:
        model = hf.SiglipModel(hf.SiglipConfig(**towers))
        processor = hf.SiglipImageProcessor(size={"height": tiny.SIZE, "width": tiny.SIZE})
        model.logit_scale.data.fill_(2.0)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: save_zero_shot_model(name, tmp_path_factory.mktemp(name)) for name in ("clip", "siglip")}


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    return tiny.write_image_directory(tmp_path_factory.mktemp("large"), tiny.make_color_dataset(24, size=40))


def assert_equals_pipeline(classifier, directory, photos, template):
    """SigLIP's pipeline gives sigmoids, from which the softmax follows."""
    classify = hf.pipeline("zero-shot-image-classification", str(directory), device="cpu")
    for file in sorted(photos.rglob("*.png"))[::8]:
        output = classify(str(file), candidate_labels=classifier.labels, hypothesis_template=template)
        scores = {entry["label"]: entry["score"] for entry in output}
        expected = torch.tensor([scores[label] for label in classifier.labels])
        expected = expected.logit().softmax(0) if classify.model.config.model_type == "siglip" else expected
        actual = classifier(classifier.spec.pixels(file)[None])[0].softmax(0)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def list_changed_keys(before, after):
    before, after = (load_file(directory / "model.safetensors") for directory in (before, after))
    assert before.keys() == after.keys()
    return [key for key in before if not before[key].equal(after[key])]


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_pretraining_changes_only_the_image_tower(sources, large_photos, tmp_path, model_type):
    source, run, export = sources[model_type], tmp_path / "run", tmp_path / "export"
    assert_equals_pipeline(load(source, labels=tiny.LABELS), source, large_photos, "a photo of a {}.")
    main(["pretrain", "--model", str(source), "--dataset", str(large_photos), "--output_dir", str(run), *FAST])
    main(["export", "--model", str(run), "--output_dir", str(export)])
    changed = list_changed_keys(source, export)
    assert changed
    assert all(key.startswith("vision_model.") for key in changed)
    metadata = json.loads((export / "pretraining.json").read_text())
    assert metadata["method"] == "lora"
    assert metadata["pixels"]["input_size"] == [16, 16]
    assert "zero-shot-image-classification" in (export / "README.md").read_text()
    assert {file.name for file in export.glob("token*")} <= set(PUBLIC_FILES)
    classifier = load(export, labels=["cat", "dog"], prompt_template=TEMPLATE)
    assert classifier.spec == load(source, labels=tiny.LABELS).spec
    assert_equals_pipeline(classifier, export, large_photos, TEMPLATE)

    results = evaluate_robustness(export, large_photos, level="pgd", bf16=False, disable_tqdm=True)
    assert (results["eps"], results["labels"]) == (pytest.approx(2 / 255), tiny.LABELS)
    assert results["num_samples"] < 24
    assert results["num_seen_in_training"] == 0
    with pytest.raises(RoliError, match="holds another model's run"):
        evaluate_robustness(source, large_photos, level="pgd", output_dir=export, overwrite_output_dir=True)


@pytest.mark.parametrize(("model_type", "method"), [("clip", "lora"), ("siglip", "full")])
def test_fine_tuned_model_is_still_a_zero_shot_model(sources, large_photos, tmp_path, model_type, method):
    source, run, export = sources[model_type], tmp_path / "run", tmp_path / "export"
    argv = ["train", "--model", str(source), "--dataset", str(large_photos), "--output_dir", str(run), *FAST]
    main([*argv, "--prompt_template", TEMPLATE, "--method", method, "--level", "pgd"])
    export_run(run, export)
    changed = list_changed_keys(source, export)
    assert changed
    assert all(key.startswith("vision_model.") and "patch_embedding" not in key for key in changed)
    assert_equals_pipeline(load(run), export, large_photos, TEMPLATE)
    assert_equals_pipeline(load(run, labels=["cat", "dog"]), export, large_photos, TEMPLATE)
    assert "['my blue one', 'my green one', 'my red one']" in (export / "README.md").read_text()

    options = {"output_dir": run, "overwrite_output_dir": True, "max_samples": 3}
    for measure in (partial(evaluate_robustness, level="pgd", bf16=False), partial(certify, sigma=0.25)):
        for model, template in ((run, "another {}"), (load(run, labels=tiny.LABELS[::-1]), None)):
            with pytest.raises(RoliError, match="other zero-shot classes or prompts"):
                measure(model, large_photos, prompt_template=template, **options)
    evaluate_robustness(run, large_photos, level="pgd", bf16=False, prompt_template=TEMPLATE, **options)


@pytest.mark.parametrize("is_zero_shot", [True, False])
def test_interrupted_pretraining_continues_as_it_began(sources, large_photos, tmp_path, monkeypatch, log, is_zero_shot):
    argv = ["pretrain", "--model", str(sources["clip"]), "--dataset", str(large_photos), "--output_dir", str(tmp_path)]
    argv += [*FAST, "--eval_strategy", "no", "--save_steps", "1"]
    with monkeypatch.context() as patch:
        if not is_zero_shot:
            # As in releases that pretrained every model as a plain backbone.
            patch.setattr("hf_roli.modeling.loading.read_zero_shot_config", lambda _: None)
        interrupt_command(monkeypatch, argv, PretextTrainer, "training_step", 2)
    main(argv)
    metadata = json.loads((tmp_path / "pretraining.json").read_text())
    assert "Resuming the unfinished run" in log.text
    assert (metadata["is_zero_shot"], metadata["method"]) == (is_zero_shot, "lora" if is_zero_shot else "full")


def test_saved_tower_computes_the_embeddings_of_the_trained_one(sources, tmp_path):
    args = PretrainingArguments(str(tmp_path), max_steps=1, warmup_steps=0, bf16=False, use_cpu=True)
    model, processor = prepare_model(sources["clip"], None, "full", args)
    trainer = PretextTrainer(model, args, tiny.make_color_dataset(8, size=40), processing_class=processor)
    trainer.train()
    trainer.save_model()
    saved, pixels = load(tmp_path, labels=tiny.LABELS), tiny.make_pixels()
    assert saved.model.config.vision_config.patch_size == 8
    expected = trainer.pretext.encoders[0].eval()(pixels)
    torch.testing.assert_close(saved.forward_features(pixels)[1], expected, atol=1e-4, rtol=0)


def test_loss_does_not_reward_shrinking_towards_the_mean(sources):
    classifier = load(sources["clip"], labels=tiny.LABELS)
    task = ZeroShotEmbedding(Encoder(classifier.model, classifier.spec), classifier.spec)
    task.set_targets(targets := torch.randn(64, 12, generator=torch.Generator().manual_seed(0)) + 1)
    assert task.compute_losses(targets, targets).max() < 1e-5
    mean, unrelated = targets.mean(dim=0), targets.roll(1, dims=0)
    shrunk = mean + 0.1 * (unrelated - mean)
    assert (shrunk - targets).square().sum() < (unrelated - targets).square().sum()
    assert task.compute_losses(shrunk, targets).sum() > task.compute_losses(unrelated, targets).sum()


def test_training_starts_from_the_zero_shot_classifier(sources, tmp_path):
    args = AdversarialTrainingArguments(output_dir=str(tmp_path), use_cpu=True)
    model, _ = prepare_model(sources["clip"], tiny.LABELS, "lora", args, prompt_template=TEMPLATE)
    expected, pixels = load(sources["clip"], labels=tiny.LABELS, prompt_template=TEMPLATE), tiny.make_pixels()
    torch.testing.assert_close(model(pixel_values=expected.preprocess(pixels)).logits, expected(pixels))
    with pytest.raises(RoliError, match="method='linear' trains only the head"):
        prepare_model(sources["clip"], tiny.LABELS, "linear", args, prompt_template=TEMPLATE)


def test_evaluate_and_predict_take_a_prompt_template(sources, large_photos, tmp_path, capsys):
    source, file = str(sources["clip"]), large_photos / "red" / "2.png"
    argv = ["evaluate", "--model", source, "--dataset", str(large_photos), "--output_dir", str(tmp_path)]
    main([*argv, "--prompt_template", TEMPLATE, "--level", "pgd", "--bf16", "false"])
    results = json.loads((tmp_path / "results.json").read_text())
    classifier, files = load(source, labels=tiny.LABELS, prompt_template=TEMPLATE), sorted(large_photos.rglob("*.png"))
    correct = [each["label"] == path.parent.name for each, path in zip(classifier.predict(files), files, strict=True)]
    assert results["clean_accuracy"] == pytest.approx(sum(correct) / len(files))
    assert TEMPLATE in results["model"]
    capsys.readouterr()
    main(["predict", str(file), "--model", source, "--prompt_template", TEMPLATE, "--labels", *tiny.LABELS])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(classifier.predict(file)[0]["score"])

    in_memory = hf.CLIPModel.from_pretrained(source)
    again = evaluate_robustness(in_memory, large_photos, level="pgd", bf16=False, prompt_template=TEMPLATE)
    assert again["clean_accuracy"] == results["clean_accuracy"]


def test_open_clip_repository_equals_the_transformers_model(sources, tmp_path):
    original = hf.CLIPModel.from_pretrained(sources["clip"])
    rules = [("text_model.", ""), ("vision_model.", "visual."), ("embeddings.patch_embedding", "conv1")]
    rules += [("embeddings.position_embedding.weight", "positional_embedding"), ("embeddings.", "")]
    rules += [("pre_layrnorm", "ln_pre"), ("post_layernorm", "ln_post"), ("final_layer_norm", "ln_final")]
    rules += [("encoder.layers", "transformer.resblocks"), ("layer_norm", "ln_"), ("self_attn", "attn")]
    weights = rename_keys(original, *rules, ("fc1", "c_fc"), ("fc2", "c_proj"))
    for key in [key for key in weights if "q_proj" in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    weights["visual.proj"] = weights.pop("visual_projection.weight").T.contiguous()
    weights["text_projection"] = weights.pop("text_projection.weight").T.contiguous()
    save_file(weights, tmp_path / "open_clip_model.safetensors")
    sizes = {"layers": 1, "width": 16, "mlp_ratio": 2}
    config = {"embed_dim": 12, "quick_gelu": True}
    config["vision_cfg"] = sizes | {"image_size": tiny.SIZE, "patch_size": 4, "head_width": 8}
    config["text_cfg"] = sizes | {"heads": 2, "context_length": 64, "vocab_size": 29}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(RoliError, match="no tokenizer files"):
        load(tmp_path, labels=tiny.LABELS)
    for file in sources["clip"].glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    pixels = tiny.make_pixels()
    actual, expected = (load(source, labels=tiny.LABELS)(pixels) for source in (tmp_path, sources["clip"]))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_prompts_spell_out_underscores_and_wordnet_ids():
    assert build_prompts(["grand_piano", "n01440764", "{x}"], "a {}.") == ["a grand piano.", "a tench.", "a {x}."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the names of two or more classes"),
        ({"labels": "cat"}, "needs the names of two or more classes"),
        ({"labels": tiny.LABELS, "prompt_template": "a photo"}, "prompt_template='a photo' has no {}"),
        ({"labels": tiny.LABELS, "prompt_template": "a" * 64 + " {}"}, "have equal embeddings"),
    ],
)
def test_invalid_classes_raise(sources, options, message):
    with pytest.raises(RoliError, match=message):
        load(sources["clip"], **options)


def test_prompt_template_requires_a_text_tower(backbone, photos, tmp_path):
    with pytest.raises(RoliError, match="This model has its own head"):
        evaluate_robustness(backbone("clip"), photos, prompt_template=TEMPLATE)
    args = AdversarialTrainingArguments(output_dir=str(tmp_path), use_cpu=True)
    with pytest.raises(RoliError, match="prompt_template requires a CLIP or SigLIP model with a text tower"):
        prepare_model(backbone("vit"), tiny.LABELS, "lora", args, prompt_template=TEMPLATE)
