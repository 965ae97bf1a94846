"""Compiles many generated kernels at once, from objects or from their files."""
