/* Stand-ins for the libraries of a Jetson and of WSL2. One of CUDA, NVML, DXCORE, LOADER and
 * RESOURCE_MANAGER is defined. tests/lab/platforms.py writes the files that they read. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#define STATE "/run/lab/platform/"

#if defined CUDA || defined NVML
/* The lab writes "DRIVER CUDA FAMILY" over this. A library finds only its own family's GPUs. */
static const volatile char stamp[] = "@VERSION-OF-THE-STAND-IN@";
static char driver[sizeof stamp], family[sizeof stamp];
static int cuda_version, count;
static struct gpu { char uuid[64], bus[32], name[64]; int minor, major_level, minor_level; } gpus[8];

static void read_stamp(void) {
    char own[sizeof stamp];
    for (size_t i = 0; i < sizeof stamp; i++) own[i] = stamp[i];
    sscanf(own, "%s %d %s", driver, &cuda_version, family);
}

static int initialise(const char *name) {
    char path[64], wanted[32] = "";
    read_stamp();
    FILE *file = fopen(STATE "inits", "ae");
    if (file) fprintf(file, "%s\n", name), fclose(file);
    for (snprintf(path, sizeof path, STATE "%s-hangs", name); access(path, F_OK) == 0;) sleep(1);
    snprintf(path, sizeof path, STATE "%s-fails", name);
    if (access(path, F_OK) == 0 || !(file = fopen(STATE "gpus", "re"))) return 999;
    int is_known = fscanf(file, "%31s", wanted) == 1 && !strcmp(wanted, family);
    struct gpu *gpu = gpus;
    while (is_known && fscanf(file, "%63s %31s %d %d.%d %63[^\n]", gpu->uuid, gpu->bus, &gpu->minor,
                              &gpu->major_level, &gpu->minor_level, gpu->name) == 6)
        gpu++;
    fclose(file);
    return (count = gpu - gpus) ? 0 : 100;
}
#endif

#ifdef COMPAT
__asm__(".pushsection .note.cuda.fwd_compatibility, \"a\", @note\n"
        ".long 19, 2f - 1f, 0\n.asciz \"NVIDIA Corporation\"\n.balign 4\n"
        "1: .asciz \"{\\\"CUDA Version\\\": \\\"12.9\\\", \\\"Driver\\\": [540]}\"\n"
        "2: .balign 4\n.popsection");
#endif

#ifdef RESOURCE_MANAGER
int resource_manager(void) { return 0; }
#endif

#ifdef CUDA
int resource_manager(void) __attribute__((weak));

/* The fastest comes first. */
static struct gpu *gpu_of(int device) { return &gpus[count - 1 - device]; }
static int is_integrated(int device) { return strstr(gpu_of(device)->name, "Thor") || *gpu_of(device)->bus == '-'; }

int cuDriverGetVersion(int *version) { return read_stamp(), *version = cuda_version, 0; }
int cuInit(unsigned flags) { return flags || (resource_manager && resource_manager()) ? 1 : initialise("cuda"); }
int cuDeviceGetCount(int *number) { return *number = count, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%.*s", (int)strcspn(gpu_of(device)->name, "("), gpu_of(device)->name);
    if (name[strlen(name) - 1] == ' ') name[strlen(name) - 1] = '\0';
    return 0;
}

int cuDeviceGetPCIBusId(char *text, int size, int device) {
    return snprintf(text, size, "%s", is_integrated(device) ? "0000:00:00.0" : gpu_of(device)->bus), 0;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    const char *digit = gpu_of(device)->uuid + strlen(gpu_of(device)->uuid) - 36;
    for (int i = 0; i < 16; i++, digit += 2) sscanf(digit += *digit == '-', "%2hhx", &bytes[i]);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (attribute == 18) return *value = is_integrated(device), 0;
    if (attribute == 75) return *value = gpu_of(device)->major_level, 0;
    return attribute == 76 ? (*value = gpu_of(device)->minor_level, 0) : 1;
}
#endif

#ifdef NVML
enum { NOT_SUPPORTED = 3 };
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } pci_info;

int nvmlInitWithFlags(unsigned flags) { return flags ? 2 : initialise("nvml") ? 999 : 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "%s", driver), 0; }
int nvmlDeviceGetCount_v2(unsigned *number) { return *number = count, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) { return *gpu = &gpus[index], 0; }
int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) { return snprintf(text, size, "%s", gpu->uuid), 0; }
int nvmlDeviceGetName(struct gpu *gpu, char *text, unsigned size) { return snprintf(text, size, "%s", gpu->name), 0; }
int nvmlDeviceGetMinorNumber(struct gpu *gpu, int *minor) { return (*minor = gpu->minor) < 0 ? NOT_SUPPORTED : 0; }

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, pci_info *info) {
    snprintf(info->bus_id, sizeof info->bus_id, "0000%.20s", gpu->bus);
    return *gpu->bus == '-' ? NOT_SUPPORTED : 0;
}

int nvmlDeviceGetCudaComputeCapability(struct gpu *gpu, int *major, int *minor) {
    *major = gpu->major_level, *minor = gpu->minor_level;
    return *gpu->bus == '-' ? NOT_SUPPORTED : 0;
}
#endif

#if defined DXCORE || defined LOADER
static struct adapter { unsigned wddm, is_compute_only; char store[260]; } adapters[8];

static unsigned read_adapters(void) {
    FILE *file = fopen(STATE "adapters", "re");
    struct adapter *one = adapters;
    while (file && fscanf(file, "%u %u %259s", &one->wddm, &one->is_compute_only, one->store) == 3) one++;
    if (file) fclose(file);
    return one - adapters;
}
#endif

#ifdef LOADER
/* As Windows' own: the real libcuda and its data must be where dxcore says. */
static void *real(const char *name) {
    char path[300];
    for (unsigned i = read_adapters(); dlopen("libdxcore.so", RTLD_NOW) && i--;) {
        snprintf(path, sizeof path, "%.259s/nvcubins.bin", adapters[i].store);
        if (adapters[i].wddm < 2700 || access(path, R_OK)) continue;
        snprintf(path, sizeof path, "%.259s/libcuda.so.1.1", adapters[i].store);
        void *library = dlopen(path, RTLD_NOW);
        if (library) return dlsym(library, name);
    }
    return NULL;
}

#define FORWARD(name) \
    int name(long a, long b, long c) { \
        int (*function)(long, long, long) = real(#name); \
        return function ? function(a, b, c) : 100; \
    }
FORWARD(cuDriverGetVersion) FORWARD(cuInit) FORWARD(cuDeviceGetCount) FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetName) FORWARD(cuDeviceGetPCIBusId) FORWARD(cuDeviceGetUuid) FORWARD(cuDeviceGetAttribute)
#endif

#ifdef DXCORE
struct info { unsigned handle, luid[2], sources, prefers_moves; };
struct listing { unsigned count; struct info *adapters; };
struct filtered { unsigned long long filter; struct listing listing; };
struct query { unsigned handle, kind; void *data; unsigned size; };
struct registry {
    unsigned kind, flags;
    wchar_t name[260];
    unsigned value_type, physical_index, output_size, status;
    union { unsigned long long number; wchar_t text[1]; } output;
};
enum { FIRST_HANDLE = 0x40000000 };

/* The first call gives only an upper bound. */
static int enumerate(struct listing *listing, int with_compute_only) {
    while (access(STATE "dxcore-hangs", F_OK) == 0) sleep(1);
    unsigned known = read_adapters(), room = listing->count;
    listing->count = listing->adapters ? 0 : 16;
    for (unsigned i = 0; listing->adapters && i < known && listing->count < room; i++)
        if (with_compute_only || !adapters[i].is_compute_only)
            listing->adapters[listing->count++] = (struct info){.handle = FIRST_HANDLE + i, .luid = {i}};
    return 0;
}

int D3DKMTEnumAdapters2(struct listing *listing) { return enumerate(listing, 0); }

int D3DKMTEnumAdapters3(struct filtered *asked) {
    return access(STATE "dxcore-is-old", F_OK) ? enumerate(&asked->listing, asked->filter & 1) : -1;
}

int D3DKMTQueryAdapterInfo(struct query *query) {
    struct adapter *adapter = &adapters[query->handle - FIRST_HANDLE];
    struct registry *value = query->data;
    if (query->kind == 13 && query->size == sizeof(unsigned)) return *(unsigned *)query->data = adapter->wddm, 0;
    if (query->kind != 48 || query->size < sizeof *value || value->kind != 2) return -1;
    /* With no terminator. */
    value->output_size = strlen(adapter->store) * sizeof(wchar_t);
    value->status = query->size < sizeof *value + value->output_size;
    wchar_t *text = (wchar_t *)((char *)value + __builtin_offsetof(struct registry, output));
    for (size_t i = 0; !value->status && adapter->store[i]; i++) text[i] = adapter->store[i];
    return 0;
}
#endif
