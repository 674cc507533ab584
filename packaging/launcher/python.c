/* Runs the bundle's Python in this process. PyInstaller's own loader would exec twice, set
 * LD_LIBRARY_PATH and open two archives, and so take longer than the work itself. */
#include <Python.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#include "frozen.h" /* Generated: FROZEN_MODULES, the start path's bytecode. */
#include "launcher.h"

#define LOAD(symbol)                                          \
    __typeof__(&symbol) py_##symbol = dlsym(library, #symbol); \
    if (!py_##symbol)                                         \
    return fail(dlerror())

static int fail(const char *cause) {
    fprintf(stderr, "gpuhook: the bundle is damaged (%s); install it again\n", cause);
    return 1;
}

/* A start fills these anyway, and one call costs less than a fault for each page. */
static void *populated_arena(void *context, size_t size) {
    (void)context;
    void *arena = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return arena == MAP_FAILED ? NULL : arena;
}

int run_python(const char *executable, int argc, char **argv) {
    /* The executable is <bundle>/bin/NAME or <bundle>/compat/NAME. */
    const char *end = memrchr(executable, '/', strrchr(executable, '/') - executable);
    char *home, *library_path, *extensions;
    if (!end || asprintf(&home, "%.*s/_internal", (int)(end - executable), executable) < 0 ||
        asprintf(&library_path, "%s/" LIBPYTHON, home) < 0 ||
        asprintf(&extensions, "%s/" EXTENSIONS_DIR, home) < 0)
        return fail("it is not in its directory");
    /* The heap of a start then grows in one step. */
    mallopt(M_TOP_PAD, 2 << 20);
    void *library = dlopen(library_path, RTLD_LAZY | RTLD_GLOBAL);
    if (!library)
        return fail(dlerror());
    LOAD(PyImport_FrozenModules);
    LOAD(PyPreConfig_InitIsolatedConfig);
    LOAD(Py_PreInitialize);
    LOAD(PyConfig_InitIsolatedConfig);
    LOAD(PyConfig_SetBytesString);
    LOAD(PyConfig_SetBytesArgv);
    LOAD(Py_DecodeLocale);
    LOAD(Py_InitializeFromConfig);
    LOAD(PyStatus_Exception);
    LOAD(PyImport_ImportFrozenModule);
    LOAD(PyErr_Print);
    LOAD(PyObject_GetArenaAllocator);
    LOAD(PyObject_SetArenaAllocator);

    PyObjectArenaAllocator arenas;
    py_PyObject_GetArenaAllocator(&arenas);
    arenas.alloc = populated_arena;
    py_PyObject_SetArenaAllocator(&arenas);

    /* Isolated: no environment variable, locale or working directory has a say, and no signal
     * disposition changes. */
    PyPreConfig preconfig;
    py_PyPreConfig_InitIsolatedConfig(&preconfig);
    preconfig.utf8_mode = 1;
    PyStatus status = py_Py_PreInitialize(&preconfig);
    if (py_PyStatus_Exception(status))
        return fail(status.err_msg);

    PyConfig config;
    py_PyConfig_InitIsolatedConfig(&config);
    config.site_import = 0;
    config.write_bytecode = 0;
    config.use_frozen_modules = 1;
    wchar_t *search_path[] = {py_Py_DecodeLocale(home, NULL), py_Py_DecodeLocale(extensions, NULL)};
    config.module_search_paths = (PyWideStringList){2, search_path};
    config.module_search_paths_set = 1;
    config.home = config.stdlib_dir = search_path[0];
    py_PyConfig_SetBytesString(&config, &config.executable, executable);
    py_PyConfig_SetBytesArgv(&config, argc, argv);
    *py_PyImport_FrozenModules = FROZEN_MODULES;
    status = py_Py_InitializeFromConfig(&config);
    if (py_PyStatus_Exception(status))
        return fail(status.err_msg);

    /* It ends the process itself, unless something is badly wrong. */
    py_PyImport_ImportFrozenModule("__main__");
    py_PyErr_Print();
    return 1;
}
