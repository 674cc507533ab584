/* The program behind every name in the bundle: shortcuts first, and otherwise Python. */
#ifndef LAUNCHER_H
#define LAUNCHER_H

#include <stdbool.h>
#include <stddef.h>

/* shortcut.c: these return only when there may be GPU work, or any doubt. */
void shortcut_shim(char **args);
void shortcut_hook(void);

/* relay.c: it returns only when nobody has taken the work. */
void relay_to_finisher(void);

/* mask.c */
int mask_params(const char *masked_copy, const char *rootfs);

/* python.c */
int run_python(const char *executable, int argc, char **argv);

#endif
