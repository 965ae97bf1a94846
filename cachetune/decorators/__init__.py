"""What users put on their kernels, and `install()`."""
