"""Whole jobs as functions of typed options. The command line and sweeps both call them."""
