/* The least that a launch can cost: C calling the driver in a loop, on parameters that are already packed. */
typedef int (*Launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                      void **);

int launch_many(Launch launch, void *function, unsigned grid, unsigned threads, void *stream, void **parameters,
                int count) {
    int status = 0;
    while (count--) status |= launch(function, grid, 1, 1, threads, 1, 1, 0, stream, parameters, 0);
    return status;
}
