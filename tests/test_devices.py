import joblib
import pytest

from tests import tiny


@pytest.mark.parametrize("asked_for_one", [False, True])
def test_a_lone_launched_process_gets_every_core(tmp_path, monkeypatch, asked_for_one):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = tmp_path / "script.py"
    script.write_text("import torch, hf_roli.cli\nwith hf_roli.cli.command_line(): print(torch.get_num_threads())")
    flags = ["--num_processes=1", *(["--num_cpu_threads_per_process=1"] if asked_for_one else [])]
    done = tiny.run_python("-m", "accelerate.commands.launch", *flags, script)
    assert int(done.stdout) == (1 if asked_for_one else joblib.cpu_count(only_physical_cores=True))
