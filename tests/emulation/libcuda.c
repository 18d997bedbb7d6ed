// As much of the CUDA driver as Triton's launcher calls. It runs nothing, and reports each launch.
#include <stdint.h>
#include <string.h>

typedef struct { unsigned grid[3], block[3], shared_bytes; void* stream; } Launch;  // the start of a CUlaunchConfig
enum { MOST_THREADS = 0, MOST_SHARED_BYTES = 97, INVALID_VALUE = 1 };

int shared_bytes;
void (*on_launch)(const char* name, unsigned blocks, unsigned threads, unsigned shared_bytes, void* stream);

int cuLaunchKernelEx(const Launch* launch, const char* function, void** arguments, void** extra) {
    const unsigned* grid = launch->grid;
    if (grid[1] > 65535 || grid[2] > 65535 || launch->shared_bytes > shared_bytes) return INVALID_VALUE;
    on_launch(function, grid[0] * grid[1] * grid[2], launch->block[0], launch->shared_bytes, launch->stream);
    return 0;
}

// NVRTC asks a driver that it finds for its private functions.
int cuGetExportTable() { return INVALID_VALUE; }

#define ANSWER(name, parameters, statement) int name parameters { statement; return 0; }
ANSWER(cuCtxGetCurrent, (void** context), *context = (void*)1)
ANSWER(cuCtxGetDevice, (int* device), *device = 0)
ANSWER(cuDeviceGet, (int* device, int index), *device = index)
ANSWER(cuDeviceGetAttribute, (int* value, int which, int device), *value = which == MOST_SHARED_BYTES ? shared_bytes : 65536)
ANSWER(cuDeviceGetCount, (int* count), *count = 2)
ANSWER(cuDriverGetVersion, (int* version), *version = 13000)
ANSWER(cuFuncGetAttribute, (int* value, int which, void* function), *value = which == MOST_THREADS ? 1024 : 0)
ANSWER(cuGetErrorString, (int error, const char** text), *text = "invalid value")
ANSWER(cuModuleGetFunction, (char** function, void* module, const char* name), *function = strdup(name))
ANSWER(cuModuleLoadData, (void** module, const void* image), *module = (void*)1)
ANSWER(cuPointerGetAttribute, (uint64_t* address, int which, uint64_t pointer), *address = pointer)

#define ACCEPT(name) int name() { return 0; }
ACCEPT(cuCtxGetLimit) ACCEPT(cuCtxSetCurrent) ACCEPT(cuCtxSetLimit) ACCEPT(cuDevicePrimaryCtxRetain)
ACCEPT(cuFuncSetAttribute) ACCEPT(cuFuncSetCacheConfig) ACCEPT(cuInit) ACCEPT(cuModuleUnload)
ACCEPT(cuPointerGetAttributes) ACCEPT(cuStreamIsCapturing)
