"""Option declarations. They import neither torch nor transformers, so that `--help` returns immediately."""
