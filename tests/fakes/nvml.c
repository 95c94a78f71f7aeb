/* A stand-in for libnvidia-ml.so.1, which the real pynvml loads through LD_LIBRARY_PATH.
 *
 * Every call reads the file that FAKE_NVML names. Its lines are "DEVICE FIELD VALUE", and the last
 * line for a field wins. A negative value is an NVML error code; a field with no line is
 * unsupported. Device 0 holds "init", "count" and "driver". MIG instance i of card c is device
 * 100 * (c + 1) + i.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
typedef void *Handle;
#define DEVICE(handle) ((int)(intptr_t)(handle) - 1)
#define HANDLE(device) ((Handle)(intptr_t)((device) + 1))

static long long lookup(int device, const char *field) {
    long long found = -NOT_SUPPORTED, value;
    char name[32];
    int number;
    FILE *script = fopen(getenv("FAKE_NVML"), "r");
    while (fscanf(script, "%d %31s %lld", &number, name, &value) == 3)
        if (number == device && !strcmp(name, field)) found = value;
    fclose(script);
    return found;
}

/* Declares `value`, or returns the error. The field "all" fails every call on its device. */
#define READ(handle, field)                                   \
    long long value = lookup(DEVICE(handle), "all");          \
    if (value >= 0 || value == -NOT_SUPPORTED) value = lookup(DEVICE(handle), field); \
    if (value < 0) return (int)-value

int nvmlInitWithFlags(unsigned flags) { return (int)-lookup(0, "init"); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "scripted error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "%lld.1", lookup(0, "driver")) < 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = lookup(0, "count"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = HANDLE(index);
    return lookup(index, "closed") > 0 ? NO_PERMISSION : 0;
}

int nvmlDeviceGetUUID(Handle handle, char *text, unsigned size) {
    int device = DEVICE(handle);
    return snprintf(text, size, "%s-%03d-fake", device < 100 ? "GPU" : "MIG", device) < 0;
}
int nvmlDeviceGetName(Handle handle, char *text, unsigned size) { return snprintf(text, size, "Fake L4") < 0; }

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    READ(handle, "migs");
    *current = *pending = value > 0;
    return 0;
}
int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) { READ(handle, "migs"); *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned index, Handle *instance) {
    READ(handle, "migs");
    *instance = HANDLE(100 * (DEVICE(handle) + 1) + index);
    return index < value ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Handle handle, unsigned rates[2]) { READ(handle, "util"); rates[0] = value; return 0; }
int nvmlDeviceGetPowerUsage(Handle handle, unsigned *mw) { READ(handle, "power"); *mw = value; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(Handle handle, uint64_t *mj) { READ(handle, "energy"); *mj = value; return 0; }
int nvmlDeviceGetTemperature(Handle handle, int sensor, unsigned *c) { READ(handle, "celsius"); *c = value; return 0; }

/* Version 1 counts what the driver reserves as used. */
int nvmlDeviceGetMemoryInfo(Handle handle, uint64_t memory[3]) {
    READ(handle, "used");
    memory[0] = lookup(DEVICE(handle), "total");
    memory[2] = value + (400 << 20);
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(Handle handle, uint64_t memory[5]) {
    if (lookup(0, "old_driver") > 0) return 13;
    READ(handle, "used");
    memory[1] = lookup(DEVICE(handle), "total");
    memory[4] = value;
    return 0;
}

/* Only the older name exists here, as in older drivers. */
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle handle, uint64_t *bits) { READ(handle, "events"); *bits = value; return 0; }
