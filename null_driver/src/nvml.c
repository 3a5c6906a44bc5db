// The calls of NVML by which torch and Ray count and name the GPUs. No wheel has its header.
#include <stdio.h>

#include "null_driver.h"

enum { NOT_SUPPORTED = 3 };

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) ANSWER(*count = installed_devices())
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) ANSWER(*device = new_handle())
int nvmlDeviceGetName(void *device, char *name, unsigned length) ANSWER(snprintf(name, length, DEVICE_NAME))

// torch looks these up to say who else holds a device's memory, when it has run out.
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device) ANSWER(*device = new_handle())
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) ANSWER(*count = 0)
int nvmlDeviceGetNvLinkRemoteDeviceType(void *device, unsigned link, int *type) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *device, unsigned link, void *address) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return NOT_SUPPORTED; }
