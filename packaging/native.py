"""The system calls that Python lacks, as two out-of-line cffi modules.

Whatever is newer than Linux 4.18 is declared here, so that the build works on old headers.
"""

from cffi import FFI


def module(name: str, declarations: str, source: str) -> FFI:
    ffi = FFI()
    ffi.cdef(declarations)
    ffi.set_source(name, source, define_macros=[("_GNU_SOURCE", "1")])
    return ffi


linux = module(
    "hook.linux._native",
    """
    int mount(const char *, const char *, const char *, unsigned long, const char *);
    int umount2(const char *, int);
    int setns(int, int);
    int unshare(int);
    int copy_tree(int, unsigned flags);
    int place_tree(int, int, unsigned flags);
    int set_file_owner(unsigned, unsigned);
    int open_resolved(int, const char *, uint64_t flags, uint64_t resolve);
    """,
    """
    #include <linux/securebits.h>
    #include <sched.h>
    #include <stdint.h>
    #include <sys/fsuid.h>
    #include <sys/mount.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    #ifndef SYS_openat2
    #define SYS_openat2 437
    #endif

    #ifndef SYS_open_tree
    #define SYS_open_tree 428
    #define SYS_move_mount 429
    #endif

    static int copy_tree(int top, unsigned flags) {
        return syscall(SYS_open_tree, top, "", flags);
    }

    static int place_tree(int tree, int target, unsigned flags) {
        return syscall(SYS_move_mount, tree, "", target, "", flags);
    }

    static int open_resolved(int dir, const char *path, uint64_t flags, uint64_t resolve) {
        struct { uint64_t flags, mode, resolve; } how = {flags, 0, resolve};
        return syscall(SYS_openat2, dir, path, &how, sizeof how);
    }

    /* Without the secure bit, leaving uid 0 would cost the capabilities over files. */
    static int set_file_owner(unsigned uid, unsigned gid) {
        int bits = prctl(PR_GET_SECUREBITS);
        if (bits < 0 || prctl(PR_SET_SECUREBITS, bits | SECBIT_NO_SETUID_FIXUP) < 0)
            return -1;
        setfsgid(gid);
        setfsuid(uid);
        return prctl(PR_SET_SECUREBITS, bits);
    }
    """,
)

# One struct for each member of `union bpf_attr` that is used; the kernel zero-extends them.
BPF_STRUCTS = """
    struct prog_load {
        uint32_t prog_type, insn_cnt;
        const char *insns, *license;
        uint32_t log_level, log_size;
        char *log_buf;
        uint32_t kern_version, prog_flags;
        char prog_name[16];
    };
    struct prog_attach {
        uint32_t target_fd, attach_bpf_fd, attach_type, attach_flags, replace_bpf_fd;
    };
    struct prog_query {
        uint32_t target_fd, attach_type, query_flags, attach_flags;
        uint32_t *prog_ids;
        uint32_t prog_cnt, padding;
        uint64_t written_by_newer_kernels[4];
    };
    struct by_id { uint32_t id, next_id; };
    struct get_info { uint32_t bpf_fd, info_len; void *info; };
    struct pin { const char *pathname; uint32_t bpf_fd, file_flags; };
    struct link_update { uint32_t link_fd, new_prog_fd, flags, old_prog_fd; };
    struct prog_info {
        uint32_t type, id;
        char tag[8];
        uint32_t jited_prog_len, xlated_prog_len;
        char *jited_prog_insns, *xlated_prog_insns;
        uint64_t load_time;
        uint32_t created_by_uid, nr_map_ids;
        uint32_t *map_ids;
        char name[16];
    };
    struct link_info { uint32_t type, id, prog_id, padding; uint64_t cgroup_id; };
"""

cgroups = module(
    "cgroups._native",
    BPF_STRUCTS + "int bpf(int, void *, unsigned); int enter_hidden_tmpfs(void);",
    """
    #include <sched.h>
    #include <stdint.h>
    #include <sys/mount.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    _Static_assert(sizeof(void *) == 8, "bpf(2) takes 64-bit pointers");

    static int bpf(int command, void *attr, unsigned size) {
        return syscall(SYS_bpf, command, attr, size);
    }

    #ifndef SYS_fsopen
    #define SYS_fsopen 430
    #define SYS_fsconfig 431
    #define SYS_fsmount 432
    #endif

    /* Change directory to a tmpfs that nobody else sees, and that ends with this process. */
    static int enter_hidden_tmpfs(void) {
        const int create = 6;
        int context = syscall(SYS_fsopen, "tmpfs", 0);
        if (context >= 0 && syscall(SYS_fsconfig, context, create, NULL, NULL, 0) == 0) {
            int root = syscall(SYS_fsmount, context, 0, 0);
            if (root >= 0) return fchdir(root);
        }
        /* Before Linux 5.2. /proc is sure to be a mount, as a chroot's root is not. */
        if (unshare(CLONE_NEWNS) || mount(NULL, "/proc", NULL, MS_PRIVATE, NULL)) return -1;
        return mount("tmpfs", "/proc", "tmpfs", 0, NULL) ? -1 : chdir("/proc");
    }
    """
    + BPF_STRUCTS,
)
