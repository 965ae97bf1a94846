/* The part of the CUDA driver that Proton's runtime calls, with host memory as device memory. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuCtxGetCurrent(void **out) { return *out = (void *)1, 0; }
int cuCtxGetDevice(int *out) { return *out = 0, 0; }
int cuCtxSynchronize(void) { return 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0, 0; }
int cuDeviceGet(int *out, int index) { return *out = index, 0; }
int cuDeviceGetAttribute(int *out, int which, int device) { return *out = 9, 0; }
int cuMemAllocHost_v2(void **out, size_t size) { return *out = malloc(size), 0; }
int cuMemFreeHost(void *memory) { return free(memory), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *stream) { return memcpy(to, from, size), 0; }
int cuStreamCreateWithPriority(void **out, unsigned flags, int priority) { return *out = (void *)2, 0; }
int cuStreamSynchronize(void *stream) { return 0; }
int cuStreamDestroy(void *stream) { return 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
