/* Stands in for the CUDA driver. It runs nothing, and keeps what the last launch was given. */
#include <stdint.h>
#include <string.h>

#define MAX_PARAMETERS 512

struct {
    uint64_t count, function, stream;
    uint32_t grid[3], block[3], shared, parameter_count;
    uint32_t sizes[MAX_PARAMETERS]; /* set by the test, as a real driver reads them from the module */
    uint64_t parameters[MAX_PARAMETERS];
} last;

uint64_t context = 1, modules_loaded, modules_unloaded, stack_size = 1024;
int launch_status;

/* While some thread captures a graph, these calls end its capture unless their thread's mode is relaxed. */
uint64_t capturing, captures_broken, allocations_freed;
static _Thread_local int capture_mode;
static int unsafe_call(void) { return capturing && capture_mode != 2 ? (captures_broken++, 900) : 0; }

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    capture_mode = *mode;
    return *mode = previous, 0;
}

int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters, void **extra) {
    last.count++;
    last.function = (uintptr_t)function, last.stream = (uintptr_t)stream, last.shared = shared;
    last.grid[0] = gx, last.grid[1] = gy, last.grid[2] = gz;
    last.block[0] = bx, last.block[1] = by, last.block[2] = bz;
    for (uint32_t i = 0; i < last.parameter_count; i++) {
        last.parameters[i] = 0;
        memcpy(&last.parameters[i], parameters[i], last.sizes[i]);
    }
    return launch_status;
}

int cuGetErrorString(int status, const char **text) { return *text = "made-up fault", 0; }
int cuCtxGetCurrent(uint64_t *out) { return *out = context, 0; }
int cuCtxGetDevice(int *out) { return *out = 0, 0; }
int cuCtxGetLimit(uint64_t *out, int which) { return *out = stack_size, 0; }
int cuCtxSetLimit(int which, uint64_t size) { return stack_size = size, unsafe_call(); }
int cuDeviceGetAttribute(int *out, int which, int device) { return *out = 227 * 1024, 0; }
int cuModuleLoadData(uint64_t *out, const char *code) { return *out = ++modules_loaded, memcmp(code, "\177ELF", 4) ? 200 : 0; }
int cuModuleGetFunction(uint64_t *out, uint64_t module, const char *name) { return *out = module, 0; }
int cuModuleUnload(uint64_t module) { return modules_unloaded++, unsafe_call(); }
int cuMemFree_v2(uint64_t address) { return allocations_freed++, unsafe_call(); }
int cuCtxPushCurrent_v2(uint64_t pushed) { return 0; }
int cuCtxPopCurrent_v2(uint64_t *out) { return *out = context, 0; }
int cuFuncGetAttribute(int *out, int which, uint64_t function) { return *out = which == 0 ? 1024 : which == 4 ? 32 : 0, 0; }
int cuFuncSetAttribute(uint64_t function, int which, int value) { return 0; }
int cuFuncSetCacheConfig(uint64_t function, int which) { return 0; }
