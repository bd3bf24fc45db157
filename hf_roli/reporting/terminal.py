"""Format results for a terminal."""

from hf_roli.results import (
    Results,
    format_adversarial_image_counts,
    format_headline,
    format_passed_checks,
    format_queries,
    list_caveats,
    list_failed_checks,
    list_norm_results,
    list_transfers,
)


def format_summary(results: Results) -> str:
    """Return a multi-line summary of `results`, which starts with any failed check."""
    lines = [*list_failed_checks(results), format_headline(results)]
    lines += [
        "  {} alone: {:.1%}, 95% interval {:.1%} to {:.1%}".format(
            name, each["robust_accuracy"], *each["robust_interval"]
        )
        for name, each in list_norm_results(results)
    ]
    lines += [*filter(None, [format_queries(results)]), *list_caveats(results)]
    lines += [
        f"  {attack['name']}: succeeded on {attack['broken']} of {attack['attacked']}, {attack['remaining']} remaining"
        for attack in results["attacks"]
    ]
    if results["reliable"]:
        lines.append(format_passed_checks(results))
    if image_counts := format_adversarial_image_counts(results):
        lines.append(image_counts)
    if corruptions := results["corruptions"]:
        lines.append(
            f"Mean accuracy under corruptions {corruptions['mean_accuracy']:.1%}, "
            f"on {corruptions['num_samples']} images from {corruptions['source']}."
        )
    for threat, transfer in list_transfers(results):
        attack = f"{transfer['attack']} at {threat}"
        lines.append(f"Accuracy of {', '.join(transfer['models'])} under {attack} generated on the source model:")
        for name, row in zip(transfer["models"], transfer["accuracy"], strict=True):
            lines.append(f"  {'  '.join(f'{value:6.1%}' for value in row)}  {name}")
    return "\n".join(lines)
