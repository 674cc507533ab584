/* Enough JSON to be sure that Python would read a document the same way. It may call a valid
 * document invalid, which only sends the caller down the full path. */
#include <string.h>

#include "launcher.h"

enum { MAX_DEPTH = 64, MAX_DIGITS = 64 };

static const char *skip_space(const char *at) { return at + strspn(at, " \t\r\n"); }

static const char *skip_string(const char *at) {
    if (*at++ != '"')
        return NULL;
    for (; *at != '"'; at++) {
        if ((unsigned char)*at < ' ')
            return NULL;
        if (*at != '\\')
            continue;
        at++;
        if (*at == 'u' && strspn(at + 1, "0123456789abcdefABCDEF") >= 4)
            at += 4;
        else if (!*at || !strchr("\"\\/bfnrt", *at))
            return NULL;
    }
    return at + 1;
}

static const char *skip_digits(const char *at) {
    size_t count = strspn(at, "0123456789");
    return count && count <= MAX_DIGITS ? at + count : NULL;
}

static const char *skip_number(const char *at) {
    at += *at == '-';
    at = *at == '0' ? at + 1 : skip_digits(at);
    if (at && *at == '.')
        at = skip_digits(at + 1);
    if (at && (*at == 'e' || *at == 'E'))
        at = skip_digits(at + 1 + (at[1] == '+' || at[1] == '-'));
    return at;
}

static const char *skip_value(const char *at, int depth);

static const char *skip_items(const char *at, char closing, int depth) {
    at = skip_space(at + 1);
    if (*at == closing)
        return at + 1;
    for (;; at = skip_space(at + 1)) {
        if (closing == '}') {
            if (!(at = skip_string(at)) || *(at = skip_space(at)) != ':')
                return NULL;
            at = skip_space(at + 1);
        }
        if (!(at = skip_value(at, depth + 1)))
            return NULL;
        if (*(at = skip_space(at)) != ',')
            return *at == closing ? at + 1 : NULL;
    }
}

/* The end of the value that starts at `at`, or NULL. */
static const char *skip_value(const char *at, int depth) {
    if (*at == '{' || *at == '[')
        return depth < MAX_DEPTH ? skip_items(at, *at == '{' ? '}' : ']', depth) : NULL;
    if (*at == '"')
        return skip_string(at);
    if (!strncmp(at, "true", 4) || !strncmp(at, "null", 4))
        return at + 4;
    return strncmp(at, "false", 5) ? skip_number(at) : at + 5;
}

static const char *next_item(const char *item) {
    const char *at = skip_space(skip_value(item, 0));
    return *at == ',' ? skip_space(at + 1) : at;
}

bool json_is_valid(const char *text, size_t size) {
    const char *end = skip_value(skip_space(text), 0);
    return end && skip_space(end) == text + size;
}

/* The value of `key`, the last if there are several. NULL if there is none, or no object. */
const char *json_member(const char *object, const char *key) {
    if (!object || *(object = skip_space(object)) != '{')
        return NULL;
    const char *found = NULL;
    size_t length = strlen(key);
    for (const char *at = skip_space(object + 1); *at == '"';) {
        const char *value = skip_space(skip_space(skip_string(at)) + 1);
        if (!strncmp(at + 1, key, length) && at[length + 1] == '"')
            found = value;
        at = next_item(value);
    }
    return found;
}

/* Whether `value` is absent, null, or a list whose items all begin with `opening`. */
bool json_is_list_of(const char *value, char opening) {
    if (!value || *value == 'n')
        return true;
    if (*value != '[')
        return false;
    const char *at = skip_space(value + 1);
    while (*at == opening)
        at = next_item(at);
    return *at == ']';
}
