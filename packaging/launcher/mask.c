/* `gpuhook mask-params COPY ROOTFS`: the shim's createContainer hook. It mounts COPY over the
 * container's /proc/driver/nvidia/params, which a runtime refuses to do from a spec. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include "launcher.h"

static int fail(const char *action) {
    fprintf(stderr, "gpuhook: cannot %s the container's /proc/driver/nvidia/params: %s\n", action,
            strerror(errno));
    return 1;
}

static int mount_on(int directory, const char *source, unsigned long flags) {
    char target[64];
    snprintf(target, sizeof target, "/proc/self/fd/%d/params", directory);
    return mount(source, target, NULL, flags, NULL);
}

int mask_params(const char *masked_copy, const char *rootfs) {
    /* Only "proc" is the image's to choose. Once that is procfs, the rest is the kernel's. */
    int root = open(rootfs, O_PATH | O_DIRECTORY);
    int proc = root < 0 ? -1 : openat(root, "proc", O_PATH | O_DIRECTORY | O_NOFOLLOW);
    struct statfs filesystem;
    if (proc < 0 || fstatfs(proc, &filesystem) < 0)
        return fail("reach");
    if (filesystem.f_type != PROC_SUPER_MAGIC)
        return 0;
    int driver = openat(proc, "driver/nvidia", O_PATH | O_DIRECTORY | O_NOFOLLOW);
    if (driver < 0 || mount_on(driver, masked_copy, MS_BIND) < 0)
        return errno == ENOENT ? 0 : fail("cover");
    unsigned long restricted = MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC;
    return mount_on(driver, NULL, MS_REMOUNT | MS_BIND | restricted) < 0 ? fail("protect") : 0;
}
