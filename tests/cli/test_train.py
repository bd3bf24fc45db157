import json
import re

import pytest

from hf_roli.cli import parse_train_flags
from hf_roli.cli.main import main
from hf_roli.modeling.loading import load_model
from hf_roli.trainer.recipes import RecipeInputs
from tests import tiny


def test_train_then_predict(backbone, photos, tmp_path, capsys):
    flags = f"--model {backbone()} --dataset {photos} --output_dir {tmp_path} --eps 4/255 --num_train_epochs 4"
    main(["train", *flags.split(), "--per_device_train_batch_size", "8"])
    assert capsys.readouterr().out == ""
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["clean_accuracy"], results["robust_accuracy"], results["eps"]) == (1, 1, 4 / 255)

    main(["predict", "--model", str(tmp_path), str(photos / "red"), str(photos / "blue/0.png")])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["label"] for line in lines] == ["red"] * 15 + ["blue"]
    assert lines[-1].keys() == {"image", "label", "score"} and lines[-1]["image"] == str(photos / "blue/0.png")


def test_example_script_defaults_to_digits(backbone, tmp_path):
    flags = ["--model", backbone(), "--max_steps", 2, "--max_train_samples", 40, "--max_eval_samples", 10]
    flags += ["--level", "pgd", "--max_validation_samples", 4]
    process = tiny.run_python(
        "-m", "accelerate.commands.launch", tiny.ROOT / "examples/run_roli.py", *flags, cwd=tmp_path
    )
    assert "demo on scikit-learn's digits" in process.stderr and "on 40 images" in process.stderr
    results = json.loads((tmp_path / "runs/vit-lora-1/results.json").read_text())
    assert (results["num_samples"], results["attack_size"]) == (10, [8, 8])


def test_flag_overrides_config_file_which_overrides_recipe(backbone, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("model: m\neps: 4/255\nlearning_rate: 1e-3\nattack_steps: 3\neval_strategy: no\nbf16: false\n")
    flags, args = parse_train_flags(["--config", str(config), "--attack_steps", "5", "--output_dir", str(tmp_path)])
    assert (flags.model, args.eps, args.learning_rate, args.attack_steps) == ("m", 4 / 255, 1e-3, 5)
    assert args.eval_strategy == "no" and not args.bf16
    inputs = RecipeInputs("bias", "roli", load_model(backbone()), 5000)
    assert not {"learning_rate", "attack_steps"} & args.get_recipe_values(inputs).keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model nobody/nothing", "Cannot load the model nobody/nothing"),
        ("--model {tmp}/absent", "does not exist"),
        ("--dataset {tmp}/empty", "holds no images"),
        ("--dataset {tmp}/absent", "does not exist"),
        ("--eps 8", "Did you mean 8/255"),
        ("--model {resnet} --method vpt", "vpt method .* ResNet"),
        ("--method lorax", "--method must be one of lora"),
        ("--recipe fast", "recipe must be one of auto, paper"),
        ("--image_size 4", "smaller than the model's 8 px patches"),
        ("--max_train_samples 0", "more than zero"),
        ("--metric_for_best_model f1", "robust_accuracy"),
        ("--learning_rat 1", "Did you mean --learning_rate"),
        ("--learning_rate fast", "invalid float"),
        ("--config {tmp}/typo.yaml", "Did you mean attack_steps"),
        ("--config {tmp}/invalid.yaml", "--save_steps has the invalid value 'often'"),
        ("--output_dir {vit}", "--overwrite_output_dir"),
        ("--output_dir {tmp}/typo.yaml", "typo.yaml"),
        ("--report_to nowhere", "nowhere"),
        ("--model {resnet} --gradient_checkpointing true", "ResNet has no gradient checkpointing"),
        ("--resume_from_checkpoint true", "no checkpoint"),
    ],
)
def test_user_error_prints_one_line(backbone, photos, tmp_path, capsys, flags, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "typo.yaml").write_text("atack_steps: 2")
    (tmp_path / "invalid.yaml").write_text("save_steps: often")
    flags = flags.format(tmp=tmp_path, resnet=backbone("resnet"), vit=backbone())
    with pytest.raises(SystemExit) as exit_info:
        main(f"train --model {backbone()} --dataset {photos} --output_dir {tmp_path}/out {flags}".split())
    assert exit_info.value.code == 2
    assert re.match(f"Error: .*{message}", capsys.readouterr().err.splitlines()[-1])
