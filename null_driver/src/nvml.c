// The calls of NVML by which torch and Ray count and name the GPUs. No wheel has its header.
#include <stdio.h>

#include "null_driver.h"

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) ANSWER(*count = installed_devices())
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) ANSWER(*device = new_handle())
int nvmlDeviceGetName(void *device, char *name, unsigned length) ANSWER(snprintf(name, length, DEVICE_NAME))
