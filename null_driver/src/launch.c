// Kernel launches, which are checked against the device's limits, logged, and not run.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>

#include "null_driver.h"

static bool launch(const char *name, dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
    note_launch_on(stream);
    log_call("launch\t%s\n", name);
    bool grid_fits = grid.x && grid.y && grid.z && grid.y <= MAX_GRID_YZ && grid.z <= MAX_GRID_YZ;
    size_t threads = (size_t)block.x * block.y * block.z;
    return grid_fits && threads && threads <= MAX_THREADS_PER_BLOCK && shared_bytes <= MAX_SHARED_BYTES;
}

// Triton, Inductor and NVRTC load their kernels through the driver API. A function's handle is its name.

static CUresult driver_launch(CUfunction name, dim3 grid, dim3 block, size_t shared_bytes, CUstream stream) {
    return launch((const char *)name, grid, block, shared_bytes, stream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    return driver_launch(function, grid, block, shared_bytes, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    dim3 block = {config->blockDimX, config->blockDimY, config->blockDimZ};
    return driver_launch(function, grid, block, config->sharedMemBytes, config->hStream);
}

CUresult cuModuleLoad(CUmodule *module, const char *file) ANSWER(*module = new_handle())
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(*module = new_handle())
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values)
    ANSWER(*module = new_handle())
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    ANSWER(*function = (CUfunction)strdup(name))

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    switch (which) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = MAX_THREADS_PER_BLOCK; break;
        case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
        default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared)
    ANSWER(*blocks = 2)

// The kernels of ATen and Transformer Engine go through the runtime API.

static cudaError_t runtime_launch(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    bool fits = launch("runtime kernel", grid, block, shared_bytes, stream);
    return fits ? cudaSuccess : remember_error(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return runtime_launch(grid, block, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return runtime_launch(config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK,
        .maxDynamicSharedSizeBytes = MAX_SHARED_BYTES,
        .numRegs = 32,
        .ptxVersion = 90,
        .binaryVersion = 90,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) ANSWER(*blocks = 2)
cudaError_t cudaOccupancyMaxActiveClusters(int *clusters, const void *kernel, const cudaLaunchConfig_t *config)
    ANSWER(*clusters = 2)

// nvcc turns `kernel<<<grid, block>>>(...)` into calls of the following, which no public header declares.

static _Thread_local cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed = (cudaLaunchConfig_t){.gridDim = grid, .blockDim = block, .dynamicSmemBytes = shared_bytes, .stream = stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared_bytes = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) ANSWER(*kernel = function)

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    return runtime_launch(grid, block, shared_bytes, stream);
}
