/* A stand-in for libnvidia-ml. tests/lab/nvml.py writes the files that it reads at each init. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define STATE "/run/lab/nvml/"
#define MODULE "/sys/module/nvidia/"

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15,
    VERSION_MISMATCH = 18,
};
enum { RECOVERY_ACTION_FIELD = 230 };
enum { MAX_DEVICES = 1024, MAX_FAULTS = 16, MIG_SLOTS = 7, LINKS = 18, MIG_UNSUPPORTED = -1 };

typedef struct device {
    struct device *parent; /* Of a MIG device. */
    unsigned index, minor, domain, bus, brand, persistent, lost, gpu_instance, compute_instance;
    unsigned profile, recovery_action, ecc_errors, link_count;
    char peers[LINKS][16];
    int capability_major, capability_minor, mig_mode;
    char uuid[96], name[96];
} device;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;

typedef struct {
    device *gpu;
    unsigned id, profile_id;
} instance_info;

typedef struct {
    unsigned id, scope;
    long long time, latency;
    unsigned type, status;
    unsigned long long value;
} field_value;

typedef struct {
    char id[32], call[64], kind[16];
    long value, times;
    double probability;
} fault;

/* The lab writes "DRIVER CUDA" over this when it installs the library. */
static const volatile char stamp[] = "@VERSION-OF-THE-STAND-IN@";
static char driver_version[sizeof stamp];
static int cuda_version, users, control_fd = -1;
static device devices[MAX_DEVICES];
static unsigned device_count, gpu_count, fault_count;
static fault faults[MAX_FAULTS];

static void read_word(const char *path, char word[static 64]) {
    FILE *file = fopen(path, "re");
    if (!file || fscanf(file, "%63s", word) != 1) strcpy(word, "absent");
    if (file) fclose(file);
}

/* Returns the file's new length, which orders processes that append at the same time. */
static long append(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0) return -1;
    long length = write(fd, text, strlen(text)) < 0 ? -1 : lseek(fd, 0, SEEK_CUR);
    close(fd);
    return length;
}

static void read_faults(void) {
    FILE *file = fopen(STATE "faults", "re");
    for (fault_count = 0; file && fault_count < MAX_FAULTS; fault_count++) {
        fault *f = &faults[fault_count];
        if (fscanf(file, "%31s %63s %15s %ld %ld %lf", f->id, f->call, f->kind, &f->value,
                   &f->times, &f->probability) != 6) break;
    }
    if (file) fclose(file);
}

/* The real library makes a node that is missing, and passes over one that it may not open. */
static int is_denied(const char *format, unsigned minor, int mode) {
    char path[64];
    snprintf(path, sizeof path, format, minor);
    return access(path, mode) != 0 && errno != ENOENT;
}

static int is_mig_denied(const device *d) {
    char path[128];
    unsigned minor;
    snprintf(path, sizeof path, "/proc/driver/nvidia/capabilities/gpu%u/mig/gi%u/ci%u/access",
             d->parent->minor, d->gpu_instance, d->compute_instance);
    FILE *file = fopen(path, "re");
    int is_known = file && fscanf(file, "DeviceFileMinor: %u", &minor) == 1;
    if (file) fclose(file);
    return is_known && is_denied("/dev/nvidia-caps/nvidia-cap%u", minor, R_OK);
}

static void read_devices(void) {
    FILE *file = fopen(STATE "gpus", "re");
    char line[512];
    device *gpu = NULL;
    unsigned is_hidden = 0, hidden_migs = 0;
    device_count = gpu_count = 0;
    while (file && device_count < MAX_DEVICES && fgets(line, sizeof line, file)) {
        device d = {0};
        if (sscanf(line, "gpu %95s %u %x:%x:00.0 %u %d %d %u %u %d %u %u %95[^\n]", d.uuid, &d.minor,
                   &d.domain, &d.bus, &d.brand, &d.capability_major, &d.capability_minor,
                   &d.persistent, &d.lost, &d.mig_mode, &d.recovery_action, &d.ecc_errors,
                   d.name) == 13) {
            hidden_migs = 0;
            if ((is_hidden = is_denied("/dev/nvidia%u", d.minor, R_OK | W_OK))) continue;
            d.index = gpu_count++;
            gpu = &devices[device_count];
        } else if (is_hidden) {
            continue;
        } else if (gpu && sscanf(line, "mig %95s %u %u %u %u %95[^\n]", d.uuid, &d.index,
                                 &d.gpu_instance, &d.compute_instance, &d.profile, d.name) == 6) {
            d.parent = gpu;
            d.index -= hidden_migs;
            if (is_mig_denied(&d) && ++hidden_migs) continue;
        } else if (gpu && gpu->link_count < LINKS &&
                   sscanf(line, "link %15s", gpu->peers[gpu->link_count++]) == 1) {
            continue;
        } else {
            abort();
        }
        devices[device_count++] = d;
    }
    if (file) fclose(file);
}

static void sleep_ms(long ms) {
    struct timespec left = {ms / 1000, ms % 1000 * 1000000};
    while (nanosleep(&left, &left)) {}
}

static int suffer_faults(const char *call) {
    for (fault *f = faults; f < faults + fault_count; f++) {
        unsigned short chance;
        char counter[128];
        if (strncmp(call, f->call, strlen(f->call))) continue;
        if (getrandom(&chance, sizeof chance, 0) < 0 || chance >= f->probability * 65536) continue;
        snprintf(counter, sizeof counter, STATE "fault-%.31s", f->id);
        long turn = append(counter, ".");
        if (turn < 0 || (f->times >= 0 && turn > f->times)) continue;
        if (!strcmp(f->kind, "fail")) return f->value;
        if (!strcmp(f->kind, "crawl")) sleep_ms(f->value);
        if (!strcmp(f->kind, "hang"))
            while (access(counter, F_OK) == 0) sleep_ms(100);
        if (!strcmp(f->kind, "crash")) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            signal(SIGSEGV, SIG_DFL);
            raise(SIGSEGV);
        }
    }
    return SUCCESS;
}

#define TRY(expression) do { int code = (expression); if (code) return code; } while (0)
#define ENTER() TRY(users ? suffer_faults(__func__) : UNINITIALIZED)
#define ENTER_DEVICE(d) ENTER(); TRY(!(d) ? INVALID_ARGUMENT : (d)->lost ? GPU_IS_LOST : SUCCESS)
#define ENTER_GPU(d) ENTER_DEVICE(d); TRY((d)->parent ? INVALID_ARGUMENT : SUCCESS)
#define ENTER_MIG(d) ENTER_DEVICE(d); TRY((d)->parent ? SUCCESS : NOT_SUPPORTED)

static int copy(char *buffer, unsigned size, const char *text) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return SUCCESS;
}

static int give(device *found, device **handle) {
    if (found->lost || (found->parent && found->parent->lost)) return GPU_IS_LOST;
    *handle = found;
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    char state[64], loaded[64], line[128], own[sizeof stamp];
    (void)flags;
    for (size_t i = 0; i < sizeof stamp; i++) own[i] = stamp[i];
    sscanf(own, "%s %d", driver_version, &cuda_version);
    read_word(MODULE "initstate", state);
    read_word(MODULE "version", loaded);
    snprintf(line, sizeof line, "%d %s %s\n", getpid(), driver_version, state);
    append(STATE "inits", line);
    if (strcmp(state, "live")) return DRIVER_NOT_LOADED;
    if (strcmp(loaded, driver_version)) return VERSION_MISMATCH;
    /* Like the real library, hold a real module. The simulated one has no such parameter. */
    if (control_fd < 0 && access(MODULE "parameters/procfs", F_OK) == 0)
        control_fd = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    read_faults();
    TRY(suffer_faults(__func__));
    read_devices();
    users++;
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    ENTER();
    if (--users == 0 && control_fd >= 0) close(control_fd), control_fd = -1;
    return SUCCESS;
}

const char *nvmlErrorString(int code) {
    switch (code) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case TIMEOUT: return "Timeout";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    ENTER();
    return copy(version, size, driver_version);
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    ENTER();
    *version = cuda_version;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER();
    *count = gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device **handle) {
    ENTER();
    for (device *d = devices; d < devices + device_count; d++)
        if (!d->parent && d->index == index) return give(d, handle);
    return INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device **handle) {
    ENTER();
    for (device *d = devices; d < devices + device_count; d++)
        if (!strcmp(d->uuid, uuid)) return give(d, handle);
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, device **handle) {
    unsigned domain, bus;
    ENTER();
    if (sscanf(bus_id, "%x:%x:", &domain, &bus) != 2) return INVALID_ARGUMENT;
    for (device *d = devices; d < devices + device_count; d++)
        if (!d->parent && d->domain == domain && d->bus == bus) return give(d, handle);
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(device *d, char *uuid, unsigned size) {
    ENTER_DEVICE(d);
    return copy(uuid, size, d->uuid);
}

int nvmlDeviceGetName(device *d, char *name, unsigned size) {
    ENTER_DEVICE(d);
    return copy(name, size, d->name);
}

#define GETTER(function, enter, value) \
    int function(device *d, unsigned *answer) { enter(d); *answer = (value); return SUCCESS; }

GETTER(nvmlDeviceGetIndex, ENTER_DEVICE, d->index)
GETTER(nvmlDeviceIsMigDeviceHandle, ENTER_DEVICE, d->parent != NULL)
GETTER(nvmlDeviceGetMinorNumber, ENTER_GPU, d->minor)
GETTER(nvmlDeviceGetBrand, ENTER_GPU, d->brand)
GETTER(nvmlDeviceGetPersistenceMode, ENTER_GPU, d->persistent)
GETTER(nvmlDeviceGetMaxMigDeviceCount, ENTER_GPU, d->mig_mode == MIG_UNSUPPORTED ? 0 : MIG_SLOTS)
GETTER(nvmlDeviceGetGpuInstanceId, ENTER_MIG, d->gpu_instance)
GETTER(nvmlDeviceGetComputeInstanceId, ENTER_MIG, d->compute_instance)

int nvmlDeviceGetPciInfo_v3(device *d, pci_info *info) {
    ENTER_GPU(d);
    *info = (pci_info){.domain = d->domain, .bus = d->bus, .device_id = 0x20B210DE,
                       .subsystem_id = 0x146310DE};
    snprintf(info->legacy_bus_id, sizeof info->legacy_bus_id, "%04X:%02X:00.0",
             d->domain & 0xffff, d->bus & 0xff);
    snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:00.0", d->domain, d->bus);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(device *d, int *major, int *minor) {
    ENTER_GPU(d);
    *major = d->capability_major;
    *minor = d->capability_minor;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(device *d, unsigned *current, unsigned *pending) {
    ENTER_GPU(d);
    if (d->mig_mode == MIG_UNSUPPORTED) return NOT_SUPPORTED;
    *current = *pending = d->mig_mode;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device *gpu, unsigned index, device **handle) {
    ENTER_GPU(gpu);
    if (gpu->mig_mode == MIG_UNSUPPORTED) return NOT_SUPPORTED;
    if (index >= MIG_SLOTS) return INVALID_ARGUMENT;
    for (device *d = devices; d < devices + device_count; d++)
        if (d->parent == gpu && d->index == index) return give(d, handle);
    return index % 2 ? INVALID_ARGUMENT : NOT_FOUND; /* Real drivers give either. */
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device *d, device **handle) {
    ENTER_MIG(d);
    return give(d->parent, handle);
}

int nvmlDeviceGetGpuInstanceById(device *gpu, unsigned id, device **instance) {
    ENTER_GPU(gpu);
    if (geteuid()) return NO_PERMISSION;
    for (device *d = devices; d < devices + device_count; d++)
        if (d->parent == gpu && d->gpu_instance == id) return give(d, instance);
    return NOT_FOUND;
}

/* A profile's id is not the number by which it is asked for. */
#define PROFILE_ID(profile) (40 - (profile))

int nvmlGpuInstanceGetInfo(device *d, instance_info *info) {
    ENTER_MIG(d);
    *info = (instance_info){d->parent, d->gpu_instance, PROFILE_ID(d->profile)};
    return SUCCESS;
}

int nvmlDeviceGetGpuInstanceProfileInfo(device *gpu, unsigned profile, unsigned *id) {
    ENTER_GPU(gpu);
    if (profile > 16) return INVALID_ARGUMENT;
    *id = PROFILE_ID(profile);
    return SUCCESS;
}

#define ENTER_LINK(d, link) \
    ENTER_GPU(d); TRY(!(d)->link_count ? NOT_SUPPORTED : (link) >= LINKS ? INVALID_ARGUMENT : 0)

int nvmlDeviceGetNvLinkState(device *d, unsigned link, unsigned *is_active) {
    ENTER_LINK(d, link);
    *is_active = link < d->link_count;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(device *d, unsigned link, unsigned *type) {
    ENTER_LINK(d, link);
    *type = strcmp(d->peers[link], "switch") ? 0 : 2;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(device *d, unsigned link, pci_info *info) {
    ENTER_LINK(d, link);
    *info = (pci_info){0};
    if (sscanf(d->peers[link], "%x:%x", &info->domain, &info->bus) != 2) return NOT_SUPPORTED;
    snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:00.0", info->domain, info->bus);
    return SUCCESS;
}

int nvmlDeviceGetFieldValues(device *d, int count, field_value *fields) {
    ENTER_GPU(d);
    for (field_value *f = fields; f < fields + count; f++) {
        f->status = f->id == RECOVERY_ACTION_FIELD ? SUCCESS : NOT_SUPPORTED;
        f->type = 1;
        f->value = f->status ? 1 : d->recovery_action;
    }
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(device *d, int kind, int counter, unsigned long long *count) {
    ENTER_GPU(d);
    *count = kind == 1 && counter == 0 ? d->ecc_errors : 7; /* Corrected and old ones abound. */
    return SUCCESS;
}
