"""The `isolate` setting: trials in a child process, whose GPU context may be lost.

A child starts for each batch of candidates, and again after each crash or hang. Where it cannot start, as on
a GPU in exclusive mode, and in the interpreter, trials run in the caller after one warning. A round may take
`trial_timeout` plus six times its expected length. After that each config runs alone, to find the one that
hangs.
"""
