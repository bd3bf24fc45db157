"""The sweep job. Importable without Optuna, which is optional."""

from importlib.util import find_spec
from pathlib import Path

from hf_roli.options.jobs import SweepOptions
from hf_roli.pipelines.parsing import TextOptions, read_yaml
from hf_roli.sweeps.plan import build_plan, validate_plan
from hf_roli.utils.devices import is_distributed_launch
from hf_roli.utils.errors import RoliError


def run_sweep(options: SweepOptions, overrides: TextOptions) -> None:
    """Start a sweep, resume it or join it as another worker.

    Args:
        options: The job's options.
        overrides: Options that replace those of the sweep file in every run.
    """
    if is_distributed_launch():
        raise RoliError("A sweep worker is one process. Start the command once per device, not with accelerate launch.")
    validate_plan(plan := build_plan(read_yaml(options.config), overrides))
    if find_spec("optuna") is None:
        raise RoliError("Sweeps require Optuna. Run pip install optuna.")
    from hf_roli.sweeps.worker import SweepWorker

    SweepWorker(plan, options.output_dir or Path("runs", options.config.stem)).run(retry_failed=options.retry_failed)
