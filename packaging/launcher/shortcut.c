/* Calls with no GPU work in them, answered with no Python started. This mirrors hook.entry.shim,
 * hook.entry.hooks and hook.config, and knows only the plainest forms: whatever else it meets
 * is left to them. The process is short-lived, so nothing is freed. */
#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher.h"
#include "names.h" /* Generated from the Python source: the names, options and limits. */

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."
#define SPACE " \t\r\n"

struct text {
    char *data; /* NUL-terminated. NULL when it could not be read. */
    size_t size;
};

struct settings {
    const char *runtimes, *signs; /* Each item ends at a newline. */
};

static char *join(const char *first, const char *separator, const char *second) {
    char *joined;
    if (asprintf(&joined, "%s%s%s", first, separator, second) < 0)
        abort();
    return joined;
}

static const char *absolute_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value == '/' ? value : NULL;
}

/* Up to `limit` bytes and a little more, so that the caller can tell. */
static struct text read_descriptor(int fd, size_t limit) {
    struct text text = {NULL, 0};
    for (size_t capacity = 0;;) {
        if (text.size == capacity && !(text.data = realloc(text.data, (capacity = 2 * capacity + 16384) + 1)))
            abort();
        ssize_t count = text.size > limit ? 0 : read(fd, text.data + text.size, capacity - text.size);
        if (count < 0)
            return (struct text){NULL, 0};
        if (count == 0) {
            text.data[text.size] = '\0';
            return text;
        }
        text.size += count;
    }
}

static struct text read_file(const char *path, bool must_be_ours) {
    struct text text = {NULL, 0};
    struct stat status;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size <= SPEC_LIMIT &&
        (!must_be_ours || status.st_uid == 0 || status.st_uid == geteuid()))
        text = read_descriptor(fd, SPEC_LIMIT);
    if (fd >= 0)
        close(fd);
    return text;
}

/* Appends a file's path and content, each before a NUL. False if it is there and cannot be read. */
static bool add_config(FILE *sources, const char *path, bool must_exist) {
    struct stat status;
    if (!must_exist && lstat(path, &status))
        return true;
    struct text config = read_file(path, false);
    return config.data && fwrite(path, strlen(path) + 1, 1, sources) &&
           fwrite(config.data, config.size + 1, 1, sources);
}

/* Every config.toml that has a say, as one text. */
static struct text read_configs(void) {
    struct text all = {NULL, 0};
    FILE *sources = open_memstream(&all.data, &all.size);
    const char *named = getenv(CONFIG_VARIABLE);
    const char *directories[] = {absolute_variable("XDG_CONFIG_HOME"), "/etc"};
    bool is_whole = sources && (!named || !*named || add_config(sources, named, true));
    for (int i = !directories[0]; i < 2; i++)
        for (const char *const *name = CONFIG_NAMES; *name; name++)
            is_whole = is_whole && add_config(sources, join(directories[i], "/", *name), false);
    for (const char *const *path = OTHER_CONFIGS; *path; path++)
        is_whole = is_whole && add_config(sources, *path, false);
    return is_whole && fclose(sources) == 0 ? all : (struct text){NULL, 0};
}

/* Reads what hook.config wrote, provided that it was made from this very `config`. */
static bool read_summary(const char *path, struct text config, struct settings *settings) {
    struct text summary = read_file(path, true);
    const char *fields[4] = {summary.data};
    if (!summary.data || strcmp(summary.data, "gpuhook-shortcut 2"))
        return false;
    const char *end = summary.data + summary.size;
    for (int i = 1; i < 4; i++)
        if ((fields[i] = fields[i - 1] + strlen(fields[i - 1]) + 1) > end)
            return false;
    *settings = (struct settings){fields[1], fields[2]};
    return (size_t)(end - fields[3]) == config.size && !memcmp(fields[3], config.data, config.size);
}

static bool load_settings(struct settings *settings) {
    const char *session = absolute_variable("XDG_RUNTIME_DIR");
    *settings = (struct settings){DEFAULT_RUNTIMES, DEFAULT_SIGNS};
    struct text config = read_configs();
    if (config.data && !config.size)
        return true;
    return config.data &&
           (read_summary(RUN_DIR "/shortcut", config, settings) ||
            (session && read_summary(join(session, "/", "gpuhook/shortcut"), config, settings)));
}

/* Whether a \u escape could be hiding a name from a search of the bytes. Go escapes <, > and &. */
static bool has_escaped_name(const char *json) {
    for (const char *at = json; (at = strstr(at, "\\u00")); at += 4) {
        char digits[] = {at[4], at[4] ? at[5] : '\0', '\0'};
        long code = strtol(digits, NULL, 16);
        if (isalnum(code) || code == '_' || code == '-' || code == '.')
            return true;
    }
    return false;
}

/* What follows `quoted` where it is a key: the same word may be a value too. NULL if it is none. */
static const char *value_of(const char *json, const char *quoted) {
    for (const char *at = json; (at = strstr(at, quoted));) {
        at += strlen(quoted);
        at += strspn(at, SPACE);
        if (*at == ':')
            return at + 1 + strspn(at + 1, SPACE);
    }
    return NULL;
}

static bool may_ask_for_gpu(struct text spec, const struct settings *settings) {
    if (!spec.data || strlen(spec.data) != spec.size || has_escaped_name(spec.data) ||
        value_of(spec.data, SHIM_FIELD))
        return true;
    for (const char *const *sign = REQUEST_SIGNS; *sign; sign++)
        if (strstr(spec.data, *sign))
            return true;
    char *names = strdup(settings->signs);
    for (char *name = strtok(names, "\n"); name; name = strtok(NULL, "\n"))
        if (strstr(spec.data, name) || name[strspn(name, PLAIN_CHARACTERS)])
            return true;
    return false;
}

static bool is_named(const char *word, size_t length, const char *const *names) {
    while (*names && (strlen(*names) != length || strncmp(word, *names, length)))
        names++;
    return *names;
}

/* Steps over one --name, --name=value or --name value. NULL for any other option. */
static char **take_option(char **word, const char *const *valued, const char *const *switches,
                          const char **bundle) {
    const char *name = strcmp(*word, "-b") ? *word + 2 : "bundle";
    if ((*word)[1] != '-' && strcmp(*word, "-b"))
        return strcmp(*word, "-d") || !bundle ? NULL : word + 1;
    size_t length = strcspn(name, "=");
    if (is_named(name, length, switches))
        return word + 1;
    const char *value = name[length] ? name + length + 1 : *++word;
    if (!value || !is_named(name, length, valued))
        return NULL;
    if (bundle && is_named(name, length, (const char *[]){"bundle", NULL}))
        *bundle = *value ? value : ".";
    return word + 1;
}

static bool needs_no_work(char **word, const struct settings *settings) {
    while (word && *word && **word == '-')
        word = take_option(word, GLOBAL_OPTIONS, GLOBAL_SWITCHES, NULL);
    if (!word || !*word)
        return false;
    const char *verb = *word++, *bundle = ".";
    if (!strcmp(verb, "update")) {
        for (; *word; word++)
            if (**word == '-' && (*word)[strspn(*word, "-")] == 'r')
                return false; /* --resources may hold a device list. */
        return true;
    }
    if (!is_named(verb, strlen(verb), CREATING_VERBS))
        return true;
    while (word && *word)
        word = **word == '-' ? take_option(word, CREATING_OPTIONS, CREATING_SWITCHES, &bundle) : word + 1;
    return word && !may_ask_for_gpu(read_file(join(bundle, "/", "config.json"), false), settings);
}

static bool is_runtime(const char *path) {
    struct stat status;
    if (access(path, X_OK) || stat(path, &status) || !S_ISREG(status.st_mode))
        return false;
    const char *real = realpath(path, NULL);
    return real && !is_named(basename(real), strlen(basename(real)), SHIM_NAMES);
}

static char *find_runtime(const char *called_as, const struct settings *settings) {
    char linked[PATH_MAX] = "";
    if (*called_as == '/') {
        char *directory = strndup(called_as, strrchr(called_as, '/') - called_as);
        if (readlink(join(directory, "/", WRAPPED_LINK), linked, sizeof linked - 1) > 0)
            return *linked == '/' && is_runtime(linked) ? strdup(linked) : NULL;
    }
    const char *search = join(getenv("PATH") ?: "", ":", FALLBACK_PATH);
    char *names = strdup(settings->runtimes), *name;
    while ((name = strsep(&names, "\n"))) {
        if (*name == '/' && is_runtime(name))
            return name;
        char *directories = *name == '/' ? NULL : strdup(search), *directory, *path;
        while ((directory = strsep(&directories, ":")))
            if (*directory == '/' && is_runtime(path = join(directory, "/", name)))
                return path;
    }
    return NULL;
}

void shortcut_shim(char **args) {
    struct settings settings;
    char *runtime;
    if (getenv(WRAPPED_VARIABLE) || !load_settings(&settings) || !needs_no_work(args, &settings) ||
        !(runtime = find_runtime(args[-1], &settings)))
        return;
    char fingerprint[FINGERPRINT_LIMIT + 1] = "";
    size_t length = 0;
    for (char **word = args; *word && length < FINGERPRINT_LIMIT; word++)
        length += snprintf(fingerprint + length, sizeof fingerprint - length, "%s\n", *word);
    char *called_as = args[-1];
    args[-1] = runtime;
    setenv(WRAPPED_VARIABLE, fingerprint, 1);
    execv(runtime, args - 1);
    unsetenv(WRAPPED_VARIABLE);
    args[-1] = called_as;
}

/* The state's bundle. NULL if an annotation has that key too, or the path is not a plain one.
 * Nothing else is checked: the runtime wrote the state, and has parsed the spec. */
static char *bundle_of(struct text state) {
    const char *at = state.size > SPEC_LIMIT ? NULL : value_of(state.data, "\"bundle\"");
    if (!at || *at != '"' || value_of(at, "\"bundle\"") || has_escaped_name(state.data))
        return NULL;
    char *bundle = calloc(1, state.size), *end = bundle;
    for (at++; bundle && *at != '"'; *end++ = *at++)
        if (!*at || (*at == '\\' && *++at != '/'))
            return NULL;
    return bundle && *bundle == '/' && bundle[1] ? bundle : NULL;
}

void shortcut_hook(void) {
    struct settings settings;
    if (isatty(0) || !load_settings(&settings))
        return;
    /* Made before stdin is touched: Python must be able to read the state again. */
    int copy = memfd_create("state", MFD_CLOEXEC);
    if (copy < 3)
        return;
    struct text state = read_descriptor(0, SPEC_LIMIT);
    char *bundle = state.data ? bundle_of(state) : NULL;
    if (bundle && !may_ask_for_gpu(read_file(join(bundle, "/", "config.json"), false), &settings))
        _exit(0);
    if (state.data && pwrite(copy, state.data, state.size, 0) == (ssize_t)state.size)
        dup2(copy, 0);
    close(copy);
}
