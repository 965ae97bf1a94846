"""From variants to binaries, in a pool of worker processes.

Threads scale badly on Triton's compiler and cannot survive its aborts, and a jitted function cannot be
pickled. So the caller runs the front end, once for each distinct input, and sends the IR as text to the
workers. Configs that reach the same TTGIR share the remaining stages. A binary's line information is that of
the copy of the source that was compiled first.
"""
