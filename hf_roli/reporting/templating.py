"""Render the Jinja templates, with the user's text escaped."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_roli.certificates import format_certified_headline, list_certificate_notes
from hf_roli.results import (
    format_adversarial_image_counts,
    format_gate,
    format_headline,
    format_passed_checks,
    format_queries,
    list_caveats,
    list_failed_checks,
    list_norm_results,
    list_transfers,
)


def escape_markdown(value: object) -> str:
    """Return `value` as one line that Markdown cannot read as a link, a tag or the end of a table cell."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!@:])", r"\\\1", " ".join(str(value).split()))


_ENVIRONMENT = Environment(
    loader=PackageLoader("hf_roli.reporting"),
    autoescape=lambda template: bool(template and template.endswith(".html.jinja")),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {
    "text": escape_markdown,
    "python": repr,
    "percent": "{:.1%}".format,
    "headline": format_headline,
    "failures": list_failed_checks,
    "gate": format_gate,
    "image_counts": format_adversarial_image_counts,
    "caveats": list_caveats,
    "norm_results": list_norm_results,
    "transfers": list_transfers,
    "queries": format_queries,
    "passed_checks": format_passed_checks,
    "certified_headline": format_certified_headline,
    "certificate_notes": list_certificate_notes,
}


def render_template(template: str, **values: object) -> str:
    """Return the file `template` of the `templates` directory, rendered with `values`."""
    return _ENVIRONMENT.get_template(template).render(**values)
