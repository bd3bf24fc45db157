"""Sweeps: hyperparameters are searched on validation data, and the best runs are compared on the test split."""
