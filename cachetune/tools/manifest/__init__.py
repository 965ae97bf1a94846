"""Manifests: recording calls, and compiling or tuning them later, here or on other machines."""
