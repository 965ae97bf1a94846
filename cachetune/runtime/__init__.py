"""Binds calls, and loads and launches their binaries.

One C extension, in dispatch/, serves all kernels. It keys a call by the CUDA context, each tensor's dtype,
device and alignment, each integer's class, each descriptor's block shape, the constexprs and the key values.
It reads addresses and the stream through torch's stable C interface. A tensor's dtype, device and extent are
read at offsets that are found on one sample and proved on others, or else through Python.

A warm launch runs none of the Python code of `run` or `__getitem__`, except that on Python 3.10 and 3.11 a
direct call of `run` may.
"""
