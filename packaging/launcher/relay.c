/* `gpuhook prestart --finish`: hands the work to the copy of the shim that waits for it, where
 * there is one. See hook.entry.finisher. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "launcher.h"
#include "names.h" /* Generated: FINISHER_VARIABLE. */

static bool connect_to(int fd, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (*path != '/' || strlen(path) >= sizeof address.sun_path)
        return false;
    strcpy(address.sun_path, path);
    return !connect(fd, (struct sockaddr *)&address, sizeof address);
}

static bool send_streams(int fd) {
    const int streams[] = {0, 2};
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof streams)]; } control = {
        {.cmsg_len = CMSG_LEN(sizeof streams), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), streams, sizeof streams);
    struct msghdr message = {.msg_iov = &(struct iovec){"?", 1}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    return sendmsg(fd, &message, MSG_NOSIGNAL) == 1;
}

void relay_to_finisher(void) {
    const char *path = getenv(FINISHER_VARIABLE);
    int fd = path ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    unsigned char answer;
    /* It reads nothing from stdin before its first answer. */
    if (fd > 2 && connect_to(fd, path) && send_streams(fd) && read(fd, &answer, 1) == 1) {
        if (read(fd, &answer, 1) == 1)
            _exit(answer);
        fputs("gpuhook: it was killed while it prepared the container; start that again\n", stderr);
        _exit(1);
    }
    if (fd >= 0)
        close(fd);
}
