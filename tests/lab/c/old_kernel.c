/* `old-kernel ERRNO PROGRAM...`: runs PROGRAM with every system call newer than Linux 4.18 refused,
 * openat2 and the new mount calls among them. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

/* rseq, on x86-64. */
#define LAST_CALL_OF_4_18 334

int main(int argc, char **argv) {
    if (argc < 3) return fprintf(stderr, "usage: old-kernel ERRNO PROGRAM...\n"), 2;
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, LAST_CALL_OF_4_18, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(argv[1])),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return perror("seccomp"), 2;
    execvp(argv[2], argv + 2);
    return perror(argv[2]), 2;
}
