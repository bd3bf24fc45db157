import json
import re
import runpy

from tests import tiny


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    runpy.run_path(str(tiny.ROOT / "examples" / name), run_name="__main__")


def test_plain_api(backbone, photos, tmp_path, monkeypatch):
    run_example(monkeypatch, "plain_api.py", backbone("timm_vit"), photos, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["robust_accuracy"] > 0.6


def test_own_photos_then_another_library(backbone, photos, tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "own_photos.py", backbone(), photos, tmp_path)
    assert len(re.findall(r"(\w+): predicted \1 ", capsys.readouterr().out)) == 5
    run_example(monkeypatch, "another_library.py", tmp_path, photos)
    assert "9 of 9 images are robust" in capsys.readouterr().out


def test_new_method(backbone, photos, tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "new_method.py", backbone(), photos, tmp_path)
    assert "'label'" in capsys.readouterr().out
    assert json.loads((tmp_path / "roli_config.json").read_text())["method"] == "gain"
