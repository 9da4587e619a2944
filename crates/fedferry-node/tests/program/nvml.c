/* Stands in for NVIDIA's driver: GPU 0 has 15 GiB, and GPU 1 has one MIG instance of 10 GiB in its second slot. */
#include <stdio.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { WHOLE = 1, SPLIT = 2, INSTANCE = 3 };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = WHOLE + index; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *count) { *count = 7; return device == SPLIT ? OK : NOT_SUPPORTED; }

int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned slot, long *instance) {
    *instance = INSTANCE;
    return slot == 1 ? OK : NOT_FOUND;
}

int nvmlDeviceGetUUID(long device, char *text, unsigned room) {
    snprintf(text, room, "%s-%d", device == INSTANCE ? "MIG" : "GPU", device != WHOLE);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) {
    memory->total = (device == WHOLE ? 15ULL : 10ULL) << 30;
    return device == SPLIT ? NO_PERMISSION : OK;
}
