"""Readers for directories, manifests, data files and presets."""
