"""The certification job."""

from pathlib import Path

from hf_roli.certificates import Certificate
from hf_roli.data.loading import read_source
from hf_roli.evaluation.certification import certify
from hf_roli.options.certification import CertifyOptions
from hf_roli.pipelines.output_directory import reserve_results_directory
from hf_roli.runs.directory import REPORT_FILE
from hf_roli.utils.logging import logger


def run_certification(options: CertifyOptions) -> Certificate:
    """Certify a model or an ensemble, and write the certificate and the report.

    Args:
        options: The job's options.

    Returns:
        The certificate.
    """
    output_dir, _lock = reserve_results_directory(options.output_dir, options.model[0], "certificate")
    certificate = certify(
        options.model,
        read_source(options.dataset, **options.get_source_options()),
        sigma=options.sigma,
        radius=options.radius,
        curve_radii=options.curve_radii or (),
        failure_probability=options.failure_probability,
        max_passes=options.max_passes,
        early_stopping=options.early_stopping,
        max_samples=options.max_eval_samples,
        output_dir=output_dir,
        overwrite_output_dir=options.overwrite_output_dir,
        prompt_template=options.prompt_template,
        batch_size=options.per_device_eval_batch_size,
        seed=options.seed,
        bf16=options.bf16,
        disable_tqdm=options.disable_tqdm,
    )
    logger.info(f"Wrote the report to {Path(output_dir) / REPORT_FILE}.")
    return certificate
