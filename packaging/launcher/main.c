#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher.h"
#include "names.h" /* Generated: HOOK_NAMES, SHIM_NAMES, PROGRAM_NAMES. */

static bool is_among(const char *name, const char *const *names) {
    while (*names && strcmp(name, *names))
        names++;
    return *names;
}

int main(int argc, char **argv) {
    char executable[PATH_MAX] = "";
    if (argc < 1 || readlink("/proc/self/exe", executable, sizeof executable - 1) < 0) {
        fputs("gpuhook: cannot find its own files; mount /proc\n", stderr);
        return 1;
    }
    /* As hook.programs.program_name does. */
    const char *name = basename(argv[0]);
    if (!is_among(name, PROGRAM_NAMES))
        name = basename(executable);
    bool is_gpuhook = !strcmp(name, "gpuhook");

    if (is_among(name, SHIM_NAMES))
        shortcut_shim(argv + 1);
    else if (argc == 2 && !strcmp(argv[1], "prestart") && (is_gpuhook || is_among(name, HOOK_NAMES)))
        shortcut_hook();
    else if (argc == 3 && !strcmp(argv[1], "prestart") && !strcmp(argv[2], "--finish") && is_gpuhook)
        relay_to_finisher();
    else if (argc == 4 && !strcmp(argv[1], "mask-params") && is_gpuhook)
        return mask_params(argv[2], argv[3]);
    return run_python(executable, argc, argv);
}
