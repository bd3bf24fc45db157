"""Errors, logging, files, devices and dataclass fields."""
