"""Programs that use cachetune. Run them from the repository's root, as `python -m examples.demo`."""
