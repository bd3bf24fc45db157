"""Self-supervised adversarial pretraining (Chen et al., 2020; Schlarmann et al., 2024)."""
