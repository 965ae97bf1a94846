"""Binds calls, and loads and launches their binaries."""
