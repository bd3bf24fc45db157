"""`hf-roli benchmark`: checks and timings of this machine, with no download."""
