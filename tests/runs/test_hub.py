import json
import re
import shutil
import threading

import pytest
import torch
from huggingface_hub import ModelCard, constants, hf_hub_download
from transformers import pipeline

from hf_roli import AdversarialTrainer, RoliError, load, load_images, prepare_model
from hf_roli.cli.main import main
from hf_roli.runs.loading import find_run_directory
from hf_roli.tuners.methods import METHODS
from tests import tiny
from tests.hub import TOKEN, Hub
from tests.modeling.test_torch_module import Network, make_arguments
from tests.runs.trainers import perturb_trainable_parameters

WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = {"adapter_config.json", WEIGHTS_FILE}
COMMON_FILES = {"README.md", "preprocessor_config.json", "roli_config.json"}


@pytest.fixture
def hub(monkeypatch, tmp_path, backbone):
    server = Hub()
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    server.publish("maker/vit", backbone())
    # This process has read its environment already. A fresh one has not, and gets a cache of its own.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in {**settings, "HF_HUB_CACHE": str(tmp_path / "cache")}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    variables = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "fresh")}
    for name, value in {**variables, "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    tiny.make_color_dataset(1, size=50)[0]["image"].save("image.jpg")
    yield server
    server.shutdown()
    server.server_close()


def get_card(hub, name, branch="main"):
    return ModelCard(hub.repositories[name][branch]["README.md"].decode())


def extract_snippets(card):
    return re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)


def make_perturbed_trainer(base, directory, method="lora", **settings):
    trainer = tiny.make_trainer(base, directory, method, train=tiny.make_color_dataset(size=50), **settings)
    perturb_trainable_parameters(trainer.model)
    return trainer


def test_adapter_of_a_plain_module_is_pushed_and_loads_by_id(hub, tmp_path):
    module, args = Network(), make_arguments(tmp_path / "run", hub_model_id="me/module")
    model, _ = prepare_model(module, tiny.LABELS, "lora", args)
    trainer = AdversarialTrainer(model, args, train_dataset=tiny.make_color_dataset())
    perturb_trainable_parameters(model)
    trainer.push_to_hub()
    main(["push", "--model", str(tmp_path / "run"), "--hub_model_id", "me/copy"])
    pixels = tiny.make_pixels(size=16)
    for name in ("me/module", "me/copy"):
        torch.testing.assert_close(load(name, module=module)(pixels), trainer.classifier.eval()(pixels))
        assert f"load({name!r}, module=module)" in get_card(hub, name).text


def test_every_method_loads_by_id_in_a_fresh_process_after_its_base_is_updated(hub, tmp_path):
    expected, code = {}, {}
    for method in METHODS:
        trainer = tiny.make_trainer("maker/vit", tmp_path / method, method, hub_model_id=f"me/{method}")
        trainer.train()
        trainer.push_to_hub()
        expected[method] = trainer.classifier.eval()(tiny.make_pixels(size=16)).tolist()
        files = hub.repositories[f"me/{method}"]["main"]
        assert files.keys() == COMMON_FILES | (
            {"config.json", "model.safetensors"} if METHODS[method] is None else ADAPTER_FILES
        )
        assert not any(str(tmp_path.parent).encode() in content for content in files.values())
        code[method] = extract_snippets(get_card(hub, f"me/{method}"))
        assert len(code[method]) == (2 if method in ("lora", "linear", "partial", "full") else 1)
    hub.commit("maker/vit", {"config.json": b"{}"})
    script = f"""
import json, hf_roli
from tests import tiny
for blocks in {code!r}.values():
    for block in blocks:
        exec(block, {{}})
print(json.dumps({{m: hf_roli.load(f"me/{{m}}")(tiny.make_pixels(size=16)).tolist() for m in {list(METHODS)}}}))
"""
    *predictions, logits = tiny.run_python("-c", script).stdout.splitlines()
    assert len(predictions) == 11 and all(re.search("blue|green|red", prediction) for prediction in predictions)
    torch.testing.assert_close(json.loads(logits), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [None, 48])
@pytest.mark.parametrize(
    "family", ["vit", "deit_distilled", "clip", "dinov2", "swin", "timm_vit", "timm_swin", "resnet"]
)
def test_card_snippet_for_upstream_peft_reproduces_the_models_logits(hub, backbone, tmp_path, family, size):
    hub.publish("maker/base", backbone(family))
    make_perturbed_trainer("maker/base", tmp_path / "run", image_size=size).push_to_hub()
    scope, model = {}, load("me/run")
    code = extract_snippets(get_card(hub, "me/run"))[1]
    assert "hf_roli" not in code
    exec(code, scope)
    expected = model(model.spec.pixels("image.jpg")[None])
    torch.testing.assert_close(scope["logits"], expected, atol=0.01 * expected.abs().max().item(), rtol=0)


def test_report_is_uploaded_only_on_request(hub, backbone, tmp_path):
    make_perturbed_trainer(backbone(), tmp_path / "run", "full").save_model()
    for flags in ([], ["--include_report"], []):
        main(["push", "--model", "run", "--hub_model_id", "me/run", *flags])
        assert ("report.html" in hub.repositories["me/run"]["main"]) == bool(flags)


def test_pushed_backbone_is_fine_tuned_online_and_offline(hub, backbone, photos, tmp_path, monkeypatch):
    flags = f"--dataset {photos} --max_steps 1 --max_eval_samples 3 --bf16 false"
    main(f"pretrain --model {backbone()} {flags} --push_to_hub --hub_model_id me/backbone".split())
    public = {"README.md", "config.json", "model.safetensors", "preprocessor_config.json", "pretraining.json"}
    assert hub.repositories["me/backbone"]["main"].keys() == public
    main(f"train --model me/backbone {flags} --level pgd --output_dir online".split())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    main(f"train --model me/backbone {flags} --level pgd --output_dir offline".split())
    main(["export", "--model", "offline", "--output_dir", "plain"])
    assert torch.equal(load("online")(tiny.make_pixels(size=16)), load("offline")(tiny.make_pixels(size=16)))


def test_swin_with_reduced_window_has_no_upstream_snippet(hub, backbone, tmp_path):
    hub.publish("maker/base", backbone("swin"))
    make_perturbed_trainer("maker/base", tmp_path / "run", image_size=16).push_to_hub()
    assert len(extract_snippets(get_card(hub, "me/run"))) == 1


def test_cli_uploads_results_with_valid_metadata(hub, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_roli.data.loading._read_hub", lambda *_: dict(load_images(photos)))
    flags = "--output_dir run --max_steps 2 --push_to_hub"
    main(f"train --model maker/vit --dataset maker/colours {flags}".split())
    assert hub.repositories["me/run"]["main"].keys() == ADAPTER_FILES | COMMON_FILES | {"results.json"}
    data, results = get_card(hub, "me/run").data, json.loads((tmp_path / "run/results.json").read_text())
    assert (data.base_model, data.datasets, data.library_name) == ("maker/vit", ["maker/colours"], "peft")
    clean, robust = data.eval_results
    assert (clean.metric_value, robust.metric_value) == (results["clean_accuracy"], results["robust_accuracy"])
    assert robust.dataset_type == "maker/colours"
    assert "strong cascade, L-inf 8/255 at 16 x 16 px, 9 images" in robust.metric_name


def test_upload_errors_are_raised_before_training(hub, backbone, tmp_path, monkeypatch):
    def assert_rejected(message, base="maker/vit", **settings):
        with pytest.raises(RoliError, match=message):
            tiny.make_trainer(base, tmp_path / "run", push_to_hub=True, **settings)

    hub.commit("me/open", {})
    assert_rejected("Cannot write to maker/vit .* read access only", hub_model_id="maker/vit")
    assert_rejected("Cannot write to run .* Invalid token", hub_token="hf_wrong")
    assert_rejected("is not on the Hub, .* hf-roli export", base=backbone())
    assert_rejected("me/open is already public", hub_model_id="me/open", hub_private_repo=True)
    hub.commit("me/vit", hub.repositories["maker/vit"]["main"])
    assert_rejected("me/vit is the adapter's base", base="me/vit", hub_model_id="vit")
    assert_rejected("hub_strategy='checkpoint' is not supported", hub_strategy="checkpoint")
    monkeypatch.delenv("HF_TOKEN")
    assert_rejected("needs a Hub token")
    assert "me/run" not in hub.repositories


def test_failed_upload_keeps_the_run_and_can_be_retried(hub, photos, tmp_path, capsys):
    hub.fails_commits = True
    with pytest.raises(SystemExit):
        flags = "--output_dir run --max_steps 1 --push_to_hub --hub_revision trial --level pgd"
        main(f"train --model maker/vit --dataset {photos} {flags}".split())
    retry_command = re.search("Storage is full.*Retry with: hf-roli (.*)", capsys.readouterr().err.splitlines()[-1])[1]
    assert (tmp_path / "run/results.json").exists()
    hub.fails_commits = False
    main(retry_command.split())
    branches = hub.repositories["me/run"]
    assert branches["main"] == {} and branches["trial"][WEIGHTS_FILE] == (tmp_path / "run" / WEIGHTS_FILE).read_bytes()


def test_continued_adapter_keeps_its_base_revision(hub, tmp_path):
    make_perturbed_trainer("maker/vit", tmp_path / "one").push_to_hub()
    hub.commit("maker/vit", {"config.json": b"{}"})
    hf_hub_download("maker/vit", "config.json")
    make_perturbed_trainer("me/one", tmp_path / "two").save_model()
    assert load("two").labels == tiny.LABELS


def test_export_replaces_an_adapter_and_names_no_local_base(hub, backbone, tmp_path):
    earlier = make_perturbed_trainer("maker/vit", tmp_path / "earlier", hub_model_id="me/model", hub_private_repo=True)
    earlier.evaluate_robustness(tiny.make_color_dataset(3), level="pgd")
    earlier.push_to_hub()
    assert hub.private == {"me/model"}
    make_perturbed_trainer(backbone(), tmp_path / "run").save_model()
    main(["export", "--model", "run", "--output_dir", "plain"])
    main(["push", "--model", "plain", "--hub_model_id", "me/model", "--overwrite_hub_repo"])
    files = hub.repositories["me/model"]["main"]
    assert files.keys() == COMMON_FILES | {"config.json", "model.safetensors"}
    assert not any(str(backbone().parent).encode() in content for content in files.values())
    torch.testing.assert_close(load("me/model")(tiny.make_pixels()), load("run")(tiny.make_pixels()), atol=1e-5, rtol=0)


def test_card_on_a_branch_loads_that_branch(hub, tmp_path):
    make_perturbed_trainer("maker/vit", tmp_path / "run", hub_revision="trial").push_to_hub()
    assert hub.repositories["me/run"]["main"] == {}
    for code in extract_snippets(get_card(hub, "me/run", "trial")):
        exec(code, {})


def test_new_repository_is_private_unless_asked(hub, backbone, tmp_path, log):
    trainer = make_perturbed_trainer(backbone(), tmp_path / "run", "full")
    trainer.push_to_hub()
    main(["push", "--model", "run", "--hub_model_id", "me/default"])
    main(["push", "--model", "run", "--hub_model_id", "me/open", "--hub_private_repo", "false"])
    assert hub.private == {"me/run", "me/default"}
    assert re.findall(r"me/(\w+), which is (\w+)", log.text) == [
        *(("run", "private"), ("default", "private"), ("open", "public"))
    ]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_another_model_is_replaced_only_with_a_flag(hub, backbone, tmp_path, capsys, method):
    hub.publish("me/run", backbone())
    original, push = hub.repositories["me/run"]["main"], ["push", "--model", "run", "--hub_model_id", "me/run"]
    with pytest.raises(RoliError, match=r"holds another model \(model.safetensors\).* --overwrite_hub_repo"):
        tiny.make_trainer("maker/vit", tmp_path / "run", method, push_to_hub=True)
    tiny.make_trainer("maker/vit", tmp_path / "run", method, push_to_hub=True, overwrite_hub_repo=True)
    trainer = make_perturbed_trainer("maker/vit", tmp_path / "run", method)
    trainer.save_model()
    with pytest.raises(SystemExit):
        main(push)
    assert "holds another model" in capsys.readouterr().err
    main([*push, "--hub_revision", "trial"])
    assert hub.repositories["me/run"]["main"] == original
    main([*push, "--overwrite_hub_repo"])
    # The same weights from another directory, and later weights from the same directory, need no flag.
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
    main([*push, "--model", "copy"])
    perturb_trainable_parameters(trainer.model)
    trainer.save_model()
    trainer.push_to_hub()
    with pytest.raises(SystemExit):
        main([*push, "--model", "copy"])


def test_edited_card_is_uploaded_with_snippets_for_the_repository(hub, tmp_path):
    trainer = make_perturbed_trainer("maker/vit", tmp_path / "run")
    trainer.save_model()
    card = tmp_path / "run/README.md"
    card.write_text(edited := card.read_text().replace("## Limits", "## Owner\n\nThe vision team.\n\n## Limits"))
    trainer.push_to_hub()
    uploaded = get_card(hub, "me/run")
    assert "The vision team." in uploaded.text and card.read_text() == edited
    assert ["'me/run'" in code for code in extract_snippets(uploaded)] == [True, True]


def test_push_loads_the_model_only_if_its_files_changed(hub, tmp_path, monkeypatch):
    trainer, loaded = make_perturbed_trainer("maker/vit", tmp_path / "run"), []
    monkeypatch.setattr("hf_roli.runs.hub_files.load", loaded.append)
    trainer.push_to_hub()
    assert not loaded
    with (tmp_path / "run/adapter_config.json").open("a") as file:
        file.write(" ")
    trainer.push_to_hub()
    assert loaded == [tmp_path / "run"]


@pytest.mark.parametrize("is_offline", [False, True])
def test_run_is_not_loaded_without_its_threat_model_when_the_hub_is_unreachable(hub, tmp_path, monkeypatch, is_offline):
    make_perturbed_trainer("maker/vit", tmp_path / "run", "full").push_to_hub()
    hub.commit("maker/unprobed", hub.repositories["maker/vit"]["main"])
    for name in ("me/run", "maker/unprobed"):
        pipeline("image-classification", name, device="cpu")
    hub.fails_reads = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(RoliError, match=r"does not show whether it has a roli_config\.json"):
        load("me/run")
    assert find_run_directory("maker/vit") is None
    if is_offline:
        assert find_run_directory("maker/unprobed") is None


def test_plain_model_loads_from_a_mirror_without_the_hubs_error_codes(hub):
    hub.is_mirror = True
    assert find_run_directory("maker/vit") is None
