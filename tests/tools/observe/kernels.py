import triton
import triton.language as tl


def make_add():
    """A new function each time, so that Triton's in-memory cache starts empty."""

    @triton.jit
    def add_one(x, out, n, XBLOCK: tl.constexpr, NEGATE: tl.constexpr = False):
        tl.static_assert(XBLOCK != 8, "eight is too few")
        at = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
        value = tl.load(x + at, mask=at < n) + 1
        tl.store(out + at, -value if NEGATE else value, mask=at < n)

    return add_one


def configs(*sizes):
    return [triton.Config({"XBLOCK": size}) for size in sizes]


def stock_tuner(kernel, times):
    """Triton's own tuner, whose trials launch twice and take `times[XBLOCK]` milliseconds."""
    remaining = iter(times.values())

    def do_bench(run, quantiles):
        time = next(remaining)
        run(), run()
        return [time] * 3

    return triton.autotune(configs(*times), ["n"], do_bench=do_bench)(kernel)
