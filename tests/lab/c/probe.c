/* What a container sees of the GPUs, as JSON. See docs/lab.md.
 *
 * The device cgroup is checked before the driver, so open() fails with EPERM on a denied node, and
 * with ENXIO on an allowed one that no driver serves. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>

#define SHIPPED "/probe/"
#define COUNTS_FILE "/dev/shm/probe-watch"

static void die(const char *what) {
    fprintf(stderr, "probe: %s: %s\n", what, strerror(errno));
    exit(2);
}

static void print_string(const char *text) {
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        printf(*c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    putchar('"');
}

static int may_open(const char *path) {
    int fd = open(path, O_RDWR | O_NONBLOCK);
    if (fd >= 0) close(fd);
    else if (errno == EPERM) return 0;
    else if (errno != ENXIO && errno != ENODEV) die(path);
    return 1;
}

static void print_nodes(void) {
    glob_t found = {0};
    glob("/dev/{nvidia*,nvidia*/*,dri/*}", GLOB_BRACE, NULL, &found);
    const char *separator = "";
    printf("\"nodes\": {");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct stat node;
        if (stat(found.gl_pathv[i], &node) || !S_ISCHR(node.st_mode)) continue;
        printf("%s", separator);
        print_string(found.gl_pathv[i]);
        printf(": {\"major\": %u, \"minor\": %u, \"mode\": %u, \"uid\": %u, \"gid\": %u}",
               major(node.st_rdev), minor(node.st_rdev), node.st_mode & 07777, node.st_uid,
               node.st_gid);
        separator = ", ";
    }
    printf("}");
}

static void print_allowed(void) {
    glob_t found = {0};
    /* With no node to try, "nothing is allowed" would be a lie. */
    if (glob(SHIPPED "*", 0, NULL, &found)) errno = ENOENT, die(SHIPPED);
    const char *separator = "";
    printf("\"allowed\": [");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        if (!may_open(found.gl_pathv[i])) continue;
        printf("%s", separator);
        print_string(found.gl_pathv[i] + strlen(SHIPPED));
        separator = ", ";
    }
    printf("]");
}

/* Prints the members of an object, without its braces. */
static void *print_library(const char *name) {
    void *library = dlopen(name, RTLD_NOW);
    struct link_map *map;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) {
        printf("\"error\": ");
        print_string(dlerror());
        return NULL;
    }
    char *file = realpath(map->l_name, NULL);
    printf("\"path\": ");
    print_string(map->l_name);
    printf(", \"file\": ");
    print_string(file ? file : map->l_name);
    return library;
}

static int report(void) {
    printf("{");
    print_nodes();
    printf(", ");
    print_allowed();
    printf(", \"cuda\": {");
    void *cuda = print_library("libcuda.so.1");
    int (*get_version)(int *) = cuda ? dlsym(cuda, "cuDriverGetVersion") : NULL;
    int version;
    if (get_version && get_version(&version) == 0) printf(", \"version\": %d", version);
    printf("}}\n");
    return 0;
}

static volatile sig_atomic_t received;
static void remember(int number) { received = number; }

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Naps between rounds, since a waking process gets a core even on a busy machine, where a spinning
 * one waits its turn. The nap is the shortest that keeps the loop under a third of a core. */
static void nap(uint64_t round) {
    static struct timespec length = {.tv_nsec = 20000};
    static int64_t last_cpu, last_wall;
    if (round % 128 == 0) {
        int64_t cpu = nanoseconds(CLOCK_THREAD_CPUTIME_ID), wall = nanoseconds(CLOCK_MONOTONIC);
        if (3 * (cpu - last_cpu) > wall - last_wall) {
            if (length.tv_nsec < 2000000) length.tv_nsec += length.tv_nsec / 4;
        } else if (length.tv_nsec > 10000) {
            length.tv_nsec -= length.tv_nsec / 8;
        }
        last_cpu = cpu, last_wall = wall;
    }
    nanosleep(&length, NULL);
}

static int watch(const char *granted, const char *withheld) {
    /* In a file, so that the lab can read them without running anything in the container. */
    volatile struct { uint64_t opens, denials, wrongful; } *counts;
    int fd = open(COUNTS_FILE, O_RDWR | O_CREAT | O_TRUNC, 0644);
    if (fd < 0 || ftruncate(fd, sizeof *counts)) die(COUNTS_FILE);
    counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (counts == MAP_FAILED) die(COUNTS_FILE);
    signal(SIGUSR1, remember);
    signal(SIGTERM, remember);
    prctl(PR_SET_TIMERSLACK, 1);
    for (;;) {
        counts->denials += !may_open(granted);
        counts->wrongful += may_open(withheld);
        nap(++counts->opens);
        if (!received) continue;
        printf("{\"opens\": %lu, \"denials\": %lu, \"wrongful\": %lu}\n", counts->opens,
               counts->denials, counts->wrongful);
        fflush(stdout);
        if (received == SIGTERM) return 0;
        received = 0;
    }
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "report")) return report();
    if (argc == 4 && !strcmp(argv[1], "watch")) return watch(argv[2], argv[3]);
    if (argc == 3 && !strcmp(argv[1], "dlopen")) {
        printf("{");
        void *library = print_library(argv[2]);
        printf("}\n");
        return !library;
    }
    fprintf(stderr, "usage: probe report | dlopen NAME | watch ALLOWED DENIED\n");
    return 2;
}
