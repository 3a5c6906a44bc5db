// Devices, contexts, streams and events, in both the runtime API and the driver API.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_driver.h"

static _Thread_local int device, last_error;
static atomic_bool has_context;

void *new_handle(void) {
    static atomic_size_t next = 0x1000;
    return (void *)atomic_fetch_add(&next, 16);
}

int remember_error(int status) { return last_error = status; }

int current_device(void) { return device; }

int installed_devices(void) {
    const char *count = getenv("NULL_DRIVER_GPUS");
    return count ? atoi(count) : 1;
}

static int visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return installed_devices();
    int count = *list != '\0';
    for (; *list; list++) count += *list == ',';
    return count;
}

static int attribute(CUdevice_attribute which) {
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return MULTIPROCESSORS;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return MAX_THREADS_PER_BLOCK;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return MAX_GRID_YZ;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return MAX_SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;  // kHz
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;  // bits
        default: return 0;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    *properties = (struct cudaDeviceProp){
        .name = DEVICE_NAME,
        .totalGlobalMem = DEVICE_BYTES,
        .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
        .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK,
        .maxThreadsDim = {MAX_THREADS_PER_BLOCK, MAX_THREADS_PER_BLOCK, attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)},
        .maxGridSize = {INT_MAX, MAX_GRID_YZ, MAX_GRID_YZ},
        .maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR),
        .regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = MAX_SHARED_BYTES,
        .sharedMemPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
        .memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
        .unifiedAddressing = 1,
        .cooperativeLaunch = 1,
    };
    return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice ordinal) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int ordinal) {
    *value = attribute((CUdevice_attribute)which);  // the two APIs number them alike
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = visible_devices();
    return *count ? cudaSuccess : remember_error(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int ordinal) {
    if (ordinal >= visible_devices()) return remember_error(cudaErrorInvalidDevice);
    device = ordinal;
    has_context = true;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t status = last_error;
    last_error = cudaSuccess;
    return status;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context;
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

#define THE_CONTEXT ((CUcontext)8)

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetDevice(int *ordinal) ANSWER(*ordinal = device)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(*version = CUDA_VERSION)
CUresult cuDriverGetVersion(int *version) ANSWER(*version = CUDA_VERSION)
CUresult cuDeviceGetCount(int *count) ANSWER(*count = visible_devices())
CUresult cuDeviceGet(CUdevice *found, int ordinal) ANSWER(*found = ordinal)
CUresult cuCtxGetDevice(CUdevice *ordinal) ANSWER(*ordinal = device)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(*context = THE_CONTEXT)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) ANSWER(*context = THE_CONTEXT)
CUresult cuGetErrorString(CUresult status, const char **text) ANSWER(*text = "the null driver refuses this call")

cudaError_t cudaStreamCreate(cudaStream_t *stream) ANSWER(*stream = new_handle())
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) ANSWER(*stream = new_handle())
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
    ANSWER(*stream = new_handle())
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) ANSWER(*priority = 0)
cudaError_t cudaEventCreate(cudaEvent_t *event) ANSWER(*event = new_handle())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) ANSWER(*event = new_handle())

// Autotuners repeat a kernel until its times add up, so a time must not be 0.
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) ANSWER(*ms = 5)

cudaError_t cudaDeviceSynchronize(void) ANSWER(note_sync())
cudaError_t cudaStreamSynchronize(cudaStream_t stream) ANSWER(note_sync())
cudaError_t cudaEventSynchronize(cudaEvent_t event) ANSWER(note_sync())

// A library with its own copy of the runtime asks for the driver's private tables, and copes without them.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    char revised[128];  // cuda.h renames a function whose signature has changed
    snprintf(revised, sizeof revised, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, revised) ?: dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}
