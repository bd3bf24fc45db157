"""`predict` starts without the libraries of the other commands."""

from tests import tiny

SCRIPT = """
import sys
from hf_roli.cli.main import main
main(["predict", *sys.argv[1:]])
unused = {"matplotlib", "sklearn", "pyautoattack", "hf_roli.trainer", "hf_roli.evaluation"}
assert not unused & sys.modules.keys(), unused & sys.modules.keys()
"""


def test_predict_imports_neither_training_nor_plotting(backbone, photos):
    assert len(tiny.run_python("-c", SCRIPT, "--model", backbone(), photos / "red").stdout.splitlines()) == 15
