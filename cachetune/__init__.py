"""A disk-caching autotuner for Triton GPU kernels."""
