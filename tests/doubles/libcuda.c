/* Stands in for the CUDA driver. It runs nothing, and keeps what the last launch was given. */
#include <stdint.h>
#include <string.h>

#define MAX_PARAMETERS 512
#define CLUSTER_DIMENSIONS 4

struct {
    uint64_t count, function, stream;
    uint32_t grid[3], block[3], shared, parameter_count;
    uint32_t sizes[MAX_PARAMETERS]; /* set by the test, as a real driver reads them from the module */
    uint8_t parameters[MAX_PARAMETERS][128];
    uint32_t attributes[32][3]; /* by their numbers */
} last;

uint64_t context = 1, modules_loaded, modules_unloaded, stack_size = 1024, unreachable = 1;
int launch_status, driver_version = 13020;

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
    memset(last.attributes, 0, sizeof last.attributes);
    last.function = (uintptr_t)function, last.stream = (uintptr_t)stream, last.shared = shared;
    last.grid[0] = gx, last.grid[1] = gy, last.grid[2] = gz;
    last.block[0] = bx, last.block[1] = by, last.block[2] = bz;
    for (uint32_t i = 0; i < last.parameter_count; i++) memcpy(last.parameters[i], parameters[i], last.sizes[i]);
    return launch_status;
}

typedef struct {
    uint32_t grid[3], block[3], shared;
    void *stream;
    struct {
        uint32_t id, padding, value[16];
    } *attributes;
    uint32_t attribute_count;
} LaunchConfig;

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **parameters, void **extra) {
    const uint32_t *grid = config->grid, *block = config->block;
    int status = cuLaunchKernel(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], config->shared,
                                config->stream, parameters, extra);
    for (uint32_t i = 0; i < config->attribute_count; i++) {
        uint32_t id = config->attributes[i].id;
        memcpy(last.attributes[id], config->attributes[i].value, id == CLUSTER_DIMENSIONS ? 12 : 4);
    }
    return status;
}

/* The map is a plain record of what it was asked for. */
int cuTensorMapEncodeTiled(uint64_t *map, int dtype, unsigned rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *block, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    if ((uintptr_t)map % 64 || address % 16) return 1;
    memset(map, 0, 128);
    map[0] = address, map[1] = 1 << 21;
    memcpy(&map[2], (uint8_t[]){dtype, rank, interleave, swizzle, promotion, fill}, 6);
    for (unsigned axis = 0; axis < rank; axis++) {
        map[3 + axis] = sizes[axis] << 32 | block[axis] << 8 | steps[axis];
        if (axis) map[8 + axis] = strides[axis - 1];
    }
    return 0;
}

int cuPointerGetAttribute(uint64_t *out, int which, uint64_t address) { return *out = address, address == unreachable; }
int cuDriverGetVersion(int *out) { return *out = driver_version, 0; }
int cuGetErrorString(int status, const char **text) { return *text = "made-up fault", 0; }
int cuCtxGetCurrent(uint64_t *out) { return *out = context, 0; }
int cuCtxGetDevice(int *out) { return *out = 0, 0; }
int cuCtxGetLimit(uint64_t *out, int which) { return *out = stack_size, 0; }
int cuCtxSetLimit(int which, uint64_t size) { return stack_size = size, unsafe_call(); }
int cuDeviceGet(int *out, int index) { return *out = index, 0; }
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
