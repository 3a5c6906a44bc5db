// Device memory is address space that may not be touched, so it costs nothing and the host crashes if it reads it.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "null_driver.h"

#define ARENA_BYTES (32ull << 40)  // addresses are never reused
#define PAGE_BYTES (2ull << 20)
#define MAX_REGIONS (1 << 16)
#define MAX_ZEROED_BYTES (1 << 20)  // of a copy to the host; a checkpoint's pages stay untouched, and so take no memory

typedef struct {
    char *start;
    size_t bytes;
} Region;

typedef struct {
    Region regions[MAX_REGIONS];
    size_t count, bytes;
} Regions;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Regions on_device, pinned;
static char *arena;
static size_t arena_used;

static size_t whole_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

// The caller holds the lock, as for `find`.
static void add(Regions *all, void *start, size_t bytes) {
    if (all->count == MAX_REGIONS) abort();
    all->regions[all->count++] = (Region){start, bytes};
    all->bytes += bytes;
}

static Region *find(Regions *all, const char *address) {
    for (Region *each = all->regions; each < all->regions + all->count; each++)
        if (each->start <= address && address < each->start + each->bytes) return each;
    return NULL;
}

static void forget(Regions *all, void *start) {
    pthread_mutex_lock(&lock);
    Region *found = find(all, start);
    if (found) {
        all->bytes -= found->bytes;
        *found = all->regions[--all->count];
    }
    pthread_mutex_unlock(&lock);
}

bool is_device_memory(const void *address) {
    return arena && arena <= (const char *)address && (const char *)address < arena + ARENA_BYTES;
}

static bool is_pinned(const void *address) {
    pthread_mutex_lock(&lock);
    bool found = find(&pinned, address);
    pthread_mutex_unlock(&lock);
    return found;
}

size_t null_driver_pinned_bytes(void) { return pinned.bytes; }

cudaError_t cudaMalloc(void **address, size_t bytes) {
    pthread_mutex_lock(&lock);
    if (!arena) {
        void *reserved = mmap(NULL, ARENA_BYTES + PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (reserved == MAP_FAILED) abort();
        arena = (char *)whole_pages((size_t)reserved);
    }
    bool fits = on_device.bytes + bytes <= DEVICE_BYTES;
    if (fits) {
        *address = arena + arena_used;
        arena_used += whole_pages(bytes);
        add(&on_device, *address, bytes);
    }
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : remember_error(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *address) {
    forget(&on_device, address);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = DEVICE_BYTES;
    *free_bytes = DEVICE_BYTES - on_device.bytes;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
    pthread_mutex_lock(&lock);
    bool is_new = !find(&pinned, address);
    if (is_new) add(&pinned, address, bytes);
    pthread_mutex_unlock(&lock);
    return is_new ? cudaSuccess : remember_error(cudaErrorHostMemoryAlreadyRegistered);
}

cudaError_t cudaHostUnregister(void *address) {
    forget(&pinned, address);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    if (posix_memalign(address, 4096, bytes)) return remember_error(cudaErrorMemoryAllocation);
    return cudaHostRegister(*address, bytes, flags);
}

cudaError_t cudaMallocHost(void **address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }

cudaError_t cudaFreeHost(void *address) {
    forget(&pinned, address);
    free(address);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    enum cudaMemoryType on_host = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    *attributes = (struct cudaPointerAttributes){
        .type = is_device_memory(address) ? cudaMemoryTypeDevice : on_host,
        .device = current_device(),
    };
    return cudaSuccess;
}

// This is how Triton finds that it was given a CPU tensor.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    if (!is_device_memory((void *)address)) return CUDA_ERROR_INVALID_VALUE;
    switch (which) {
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = address; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(int *)value = CU_MEMORYTYPE_DEVICE; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = current_device(); break;
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    note_launch_on(stream);
    log_call("launch\tmemcpy\n");
    if (!is_device_memory(source) && !is_pinned(source)) forbid_in_capture("a copy from pageable memory");
    if (is_device_memory(target)) return cudaSuccess;
    if (!is_pinned(target)) note_sync();  // a copy to pageable memory is never asynchronous
    if (bytes <= MAX_ZEROED_BYTES) memset(target, 0, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
    note_sync();
    return cudaMemcpyAsync(target, source, bytes, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
    note_launch_on(stream);
    log_call("launch\tmemset\n");
    return cudaSuccess;
}
