"""Measurements of cachetune beside its peers. docs/performance.md has the figures."""
