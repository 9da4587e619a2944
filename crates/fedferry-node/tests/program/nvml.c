/* Stands in for NVIDIA's driver. In PCI order, GPU 0 has 15 GiB, GPU 1 has one MIG instance of 10 GiB in its second
   slot, and GPU 2 is in MIG mode with no instance. They are listed backwards. With LOST set, a fourth has failed. */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15 };
enum { WHOLE = 1, SPLIT = 2, EMPTY = 3, INSTANCE = 4 };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct pci { char name[16]; unsigned domain, bus; };

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = getenv("LOST") ? 4 : 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = EMPTY - index; return index < 3 ? OK : GPU_IS_LOST; }
int nvmlDeviceGetPciInfo_v3(long device, struct pci *pci) { pci->bus = device; return OK; }
int nvmlDeviceGetMinorNumber(long device, unsigned *minor) { *minor = device + 4; return OK; }
int nvmlDeviceGetMigMode(long device, unsigned *current, unsigned *pending) { *current = device != WHOLE; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) { *count = 7; return device == WHOLE ? NOT_SUPPORTED : OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned slot, long *instance) {
    *instance = INSTANCE;
    return device == SPLIT && slot == 1 ? OK : NOT_FOUND;
}

int nvmlDeviceGetUUID(long device, char *text, unsigned room) {
    snprintf(text, room, "%s-%ld", device == INSTANCE ? "MIG" : "GPU", device == INSTANCE ? 1 : device - WHOLE);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) {
    memory->total = (device == WHOLE ? 15ULL : 10ULL) << 30;
    return device == SPLIT ? NO_PERMISSION : OK;
}
