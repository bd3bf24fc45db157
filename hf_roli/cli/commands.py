"""Run a command: parse its flags, call its pipeline and print the result.

Pipelines are imported where they are called, because each takes seconds that the other commands need not spend.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import transformers
import wrapt

from hf_roli.certificates import format_certificate_summary
from hf_roli.cli.parsing import parse_flags, parse_sweep_flags
from hf_roli.options.benchmark import BenchmarkOptions
from hf_roli.options.certification import CertifyOptions
from hf_roli.options.evaluation import EvaluateOptions, PredictOptions, ReportOptions
from hf_roli.options.models import ExportOptions, ImportOptions, PushOptions
from hf_roli.pipelines.parsing import build_options
from hf_roli.reporting.terminal import format_summary
from hf_roli.results import Results, format_gate
from hf_roli.utils.devices import use_all_cores
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import is_main_process
from hf_roli.utils.resource_errors import translate_resource_errors

if TYPE_CHECKING:
    from hf_roli.pipelines.training import TrainConfig
    from hf_roli.trainer.arguments import AdversarialTrainingArguments


@contextmanager
def command_line() -> Iterator[None]:
    """Run a block as a command: a user error prints its message without a traceback and exits with status 2."""
    use_all_cores()
    transformers.logging.disable_progress_bar()
    if not sys.stderr.isatty():
        wrapt.register_post_import_hook(lambda datasets: datasets.disable_progress_bars(), "datasets")
    try:
        with translate_resource_errors("the batch size"):
            yield
    except (RoliError, FileExistsError, NotADirectoryError, PermissionError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print(
            "Interrupted. The same command resumes a run, an evaluation, a certification or a sweep.", file=sys.stderr
        )
        raise SystemExit(130) from None


def parse_train_flags(argv: Sequence[str] | None = None) -> "tuple[TrainConfig, AdversarialTrainingArguments]":
    """Parse and validate the flags of `hf-roli train`, for a script that runs the job itself.

    Args:
        argv: The flags. Defaults to the process's arguments.

    Returns:
        The job's options, with `load_data` and `trainer_class`, and the training arguments.
    """
    from hf_roli.pipelines.training import configure_fine_tuning

    return configure_fine_tuning(parse_flags("train", sys.argv[1:] if argv is None else argv))


def _print_results(results: Results) -> None:
    """Print the summary and the outcome of any gate, and exit with status 1 if the gate failed."""
    gate = results.get("gate")
    if is_main_process():
        print(format_summary(results), flush=True)
        if gate:
            print(format_gate(gate), file=sys.stdout if gate["passed"] else sys.stderr)
    if gate and not gate["passed"]:
        raise SystemExit(1)


def run_command(command: str, argv: Sequence[str]) -> None:
    """Run one command.

    Args:
        command: The command's name.
        argv: The arguments after the command's name.
    """
    if command == "sweep":
        from hf_roli.sweeps.job import run_sweep

        return run_sweep(*parse_sweep_flags(argv))
    values = parse_flags(command, argv)
    match command:
        case "train" | "pretrain":
            from hf_roli.pipelines.training import configure_job, run_training

            run_training(*configure_job(command, values))
        case "evaluate":
            from hf_roli.pipelines.evaluation import run_evaluation

            _print_results(run_evaluation(build_options(EvaluateOptions, values)))
        case "certify":
            from hf_roli.pipelines.certification import run_certification

            certificate = run_certification(build_options(CertifyOptions, values))
            if is_main_process():
                print(format_certificate_summary(certificate), flush=True)
        case "predict":
            from hf_roli.pipelines.prediction import run_prediction

            for prediction in run_prediction(build_options(PredictOptions, values)):
                print(json.dumps(prediction), flush=True)
        case "report":
            from hf_roli.pipelines.evaluation import run_comparison

            if headline := run_comparison(build_options(ReportOptions, values)):
                print(headline)
        case "export":
            from hf_roli.pipelines.models import run_export

            run_export(build_options(ExportOptions, values))
        case "push":
            from hf_roli.pipelines.models import run_upload

            run_upload(build_options(PushOptions, values))
        case "import-checkpoint":
            from hf_roli.pipelines.models import run_import

            run_import(build_options(ImportOptions, values))
        case "benchmark":
            from hf_roli.benchmarking.runner import run_benchmark

            print(run_benchmark(build_options(BenchmarkOptions, values)).format_table())
