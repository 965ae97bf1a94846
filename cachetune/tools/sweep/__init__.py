"""`sweep`: tunes a whole function of plain kernels, for each of several keys."""
