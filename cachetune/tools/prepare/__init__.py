"""`prepare`: a dry run of the program's step, which finds its Triton calls and leaves no trace."""
