"""All use of Triton, and so of its private interfaces."""
