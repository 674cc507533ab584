/* The program behind every name in the bundle: shortcuts first, and otherwise Python. */
#ifndef LAUNCHER_H
#define LAUNCHER_H

#include <stdbool.h>
#include <stddef.h>

/* shortcut.c: these return only when there may be GPU work, or any doubt. */
void shortcut_shim(char **args);
void shortcut_hook(void);

/* json.c, on NUL-terminated text. All but the first need text that is known to be valid. */
bool json_is_valid(const char *text, size_t size);
const char *json_member(const char *object, const char *key);
bool json_is_list_of(const char *value, char opening);

/* mask.c */
int mask_params(const char *masked_copy, const char *rootfs);

/* python.c */
int run_python(const char *executable, int argc, char **argv);

#endif
