"""From variants to binaries, in a pool of worker processes."""
