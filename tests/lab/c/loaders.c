/* `loaders egl|vulkan|opencl`: asks a real loader for its drivers, then prints each shared object
 * that it opened. A loader may close a driver that finds no GPU, so dlclose does nothing here. */
#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int dlclose(void *library) { return library == NULL; }

static void *function(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW), *found = handle ? dlsym(handle, name) : NULL;
    if (!found) fprintf(stderr, "loaders: %s\n", dlerror()), exit(2);
    return found;
}

static int print_object(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    char *file = realpath(object->dlpi_name, NULL);
    if (file) puts(file);
    return 0;
}

int main(int argc, char **argv) {
    uint32_t count = 0;
    if (argc == 2 && !strcmp(argv[1], "egl")) {
        const char *(*query)(void *, int) = function("libEGL.so.1", "eglQueryString");
        query(NULL, 0x3055 /* EGL_EXTENSIONS */);
    } else if (argc == 2 && !strcmp(argv[1], "vulkan")) {
        int (*list)(const char *, uint32_t *, void *) =
            function("libvulkan.so.1", "vkEnumerateInstanceExtensionProperties");
        list(NULL, &count, NULL);
    } else if (argc == 2 && !strcmp(argv[1], "opencl")) {
        int (*list)(uint32_t, void *, uint32_t *) = function("libOpenCL.so.1", "clGetPlatformIDs");
        list(0, NULL, &count);
    } else {
        fprintf(stderr, "usage: loaders egl|vulkan|opencl\n");
        return 2;
    }
    return dl_iterate_phdr(print_object, NULL);
}
