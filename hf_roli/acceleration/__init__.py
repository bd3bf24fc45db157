"""The surrogate model that attacks run on: weight folding, quantization, compilation and CUDA graphs."""
