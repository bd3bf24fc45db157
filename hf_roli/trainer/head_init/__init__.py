"""Stage 1: initialization of the head on the frozen backbone. RoLI is in `roli.py`."""
