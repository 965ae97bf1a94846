"""The command line, manifests, logs and reports."""
