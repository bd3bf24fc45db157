"""Randomized smoothing (Cohen et al., 2019): the sequential test, the smoothed classifier and the certificate."""
