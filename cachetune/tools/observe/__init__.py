"""Ways to see inside: the compile log, IR dumps, profiles, inspection and the report."""
