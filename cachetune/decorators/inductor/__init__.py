"""`torch.compile(backend="cachetune")`: Inductor, with cachetune choosing for its Triton kernels."""
