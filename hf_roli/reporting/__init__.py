"""Render reports, model cards and terminal summaries from stored results."""
