import re
from dataclasses import fields

import pytest

from hf_roli.cli import parse_train_flags
from hf_roli.cli.help import COMMANDS, format_help, get_summary, list_options
from hf_roli.cli.main import main
from hf_roli.cli.parsing import parse_flags, parse_sweep_flags
from hf_roli.evaluation.attacks import LEVELS
from hf_roli.modeling.conversion.convert import ACTIVATIONS
from hf_roli.modeling.conversion.sources import SOURCES
from hf_roli.pipelines.training import JOB_CLASSES, PRETRAINING_METHODS
from hf_roli.trainer.pretext.joint import JOINT_TASKS
from hf_roli.trainer.recipes import HEAD_INITS
from hf_roli.tuners.methods import METHODS
from tests import tiny

HELP_SCRIPT = """
import contextlib, runpy, sys
for command in sys.argv[1:]:
    sys.argv = ["hf-roli", *command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("hf_roli", run_name="__main__")
heavy = {"torch", "transformers", "numpy", "datasets", "peft", "timm", "accelerate"} & sys.modules.keys()
assert not heavy, heavy
"""


@pytest.fixture(autouse=True)
def terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def test_help_imports_no_heavy_module():
    assert tiny.run_python("-c", HELP_SCRIPT, "", *COMMANDS).stdout.count("usage: hf-roli") == len(COMMANDS) + 1


def test_top_level_help_describes_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert all(f"{command} {get_summary(command)}" in text for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_help_all_lists_every_option(command, capsys):
    short_help = format_help(command)
    assert len(short_help.splitlines()) <= 60
    with pytest.raises(SystemExit) as exit_info:
        main([command, "--help-all"])
    full_help = capsys.readouterr().out
    assert exit_info.value.code == 0 and full_help.startswith(short_help)
    listed = re.findall(r"^  (?:--)?(\w+)", full_help.lower(), re.MULTILINE)
    for options_class in JOB_CLASSES.get(command, COMMANDS[command]):
        assert [option.name for option in fields(options_class) if option.init and listed.count(option.name) != 1] == []


def test_example_script_prints_the_same_help(capsys):
    with pytest.raises(SystemExit):
        parse_train_flags(["--help"])
    assert capsys.readouterr().out.strip() == format_help("train").strip()


@pytest.mark.parametrize(
    ("command", "name", "choices"),
    [
        ("train", "method", METHODS),
        ("train", "head_init", HEAD_INITS),
        ("train", "level", LEVELS),
        ("train", "pretext", JOINT_TASKS),
        ("evaluate", "level", LEVELS),
        ("pretrain", "method", PRETRAINING_METHODS),
        ("import-checkpoint", "source", SOURCES),
        ("import-checkpoint", "activation", ACTIVATIONS),
    ],
)
def test_help_text_names_every_choice(command, name, choices):
    (option,) = (option for option in list_options(command) if option.name == name)
    assert set(choices) <= set(re.findall(r"\w+", option.metadata["help"]))


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((command, "disable_tqdm") for command in ("train", "pretrain", "evaluate")),
        ("train", "tf32"),
        ("export", "overwrite_output_dir"),
        ("import-checkpoint", "overwrite_output_dir"),
        ("push", "include_report"),
    ],
)
def test_boolean_flag_takes_an_optional_value(command, flag):
    positionals = ["file.pt"] if command == "import-checkpoint" else []
    for value, expected in (([], True), (["true"], True), (["false"], False)):
        assert parse_flags(command, [*positionals, f"--{flag}", *value])[flag] is expected


def test_sweep_separates_its_flags_from_overrides():
    options, overrides = parse_sweep_flags(
        ["--disable_tqdm", "--config", "a.yaml", "--retry_failed", "--dataset", "b", "c", "--seed=1"]
    )
    assert (options.config.name, options.retry_failed) == ("a.yaml", True)
    assert overrides == {"disable_tqdm": "true", "dataset": ["b", "c"], "seed": "1"}


def test_fixed_length_list_leaves_the_positional_argument():
    values = parse_flags("import-checkpoint", ["--mean", "0.1", "0.2", "0.3", "file.pt"])
    assert (values["mean"], values["checkpoint"].name) == ([0.1, 0.2, 0.3], "file.pt")
