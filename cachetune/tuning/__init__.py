"""Chooses a config for each call."""
