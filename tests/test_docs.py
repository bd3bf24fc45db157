"""The manual's snippets run as they are written, on a tiny model."""

import re
import shlex

import pytest

from hf_roli.cli.main import main
from tests import tiny

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((tiny.ROOT / "docs").glob("*.md")))]
SHORT_RUN_FLAGS = {"train": "--max_steps 1 --level pgd", "pretrain": "--max_steps 1", "evaluate": "--level pgd"}
SHORT_RUN_FLAGS["sweep"] = SHORT_RUN_FLAGS["train"]
# Placeholders, and what needs the Hub or a published file. Other tests run those commands.
SKIPPED_SNIPPET = re.compile(r"\.\.\.|\b(TINY|MODEL|CIFAR|CALTECH|IMAGENET|RUN)\b|hf-roli push|\.pth|ares-vit")


def read_code_blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (tiny.ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def extract_commands(code):
    lines = code.replace("\\\n", "").replace("$ ", "").splitlines()
    return [line for line in lines if line.startswith("hf-roli ") and not SKIPPED_SNIPPET.search(line)]


def list_runnable_steps(page):
    steps = []
    for language, code in read_code_blocks(page):
        if language in ("sh", "console"):
            steps += [("command", line) for line in extract_commands(code)]
        elif language in ("python", "yaml") and not SKIPPED_SNIPPET.search(code):
            steps.append((language, code))
    return steps


@pytest.fixture(scope="module")
def model(backbone, photos, tmp_path_factory):
    """A finished run, for pages that begin with one."""
    directory = tmp_path_factory.mktemp("out")
    main(f"train --model {backbone()} --dataset {photos} --output_dir {directory} {SHORT_RUN_FLAGS['train']}".split())
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_steps(page)])
def test_snippets_run(page, model, backbone, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my_photos", "more_photos", "imagenet_photos", "unlabelled"):
        (tmp_path / name).symlink_to(photos)
    for name in ("cat.jpg", "new_photo.jpg"):
        tiny.make_color_dataset(1)[0]["image"].save(name)
    steps = list_runnable_steps(page)
    if not any(re.search(r"--output_dir out\b", code) for _, code in steps):
        (tmp_path / "out").symlink_to(model)
    for language, code in steps:
        code = code.replace("google/vit-base-patch16-224", str(backbone())).replace("microsoft/resnet-50", str(model))
        if language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)
        elif language == "python":
            exec(re.sub(r'Arguments\(output_dir="(\w+)"', r'Arguments(max_steps=1, output_dir="api-\1"', code), {})
        else:
            argv = [
                str(f) for argument in shlex.split(code, comments=True)[1:] for f in expand_glob(tmp_path, argument)
            ]
            main([*argv, *SHORT_RUN_FLAGS.get(argv[0], "").split()])
    output_directories = [*re.findall(r"--output_dir (\w+)", str(steps)), "out"]
    assert all((tmp_path / name / "report.html").exists() for name in output_directories)


def expand_glob(directory, argument):
    return sorted(directory.glob(argument)) if "*" in argument else [argument]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    text = (tiny.ROOT / page).read_text(encoding="utf-8")
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = (tiny.ROOT / page).parent / target if target else tiny.ROOT / page
        assert file.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
