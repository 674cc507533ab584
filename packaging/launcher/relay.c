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

/* Anyone can take an abstract name once it is free. */
static bool connect_to_own(int fd, const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (strlen(name) >= sizeof address.sun_path)
        return false;
    memcpy(address.sun_path + 1, name, strlen(name));
    return !connect(fd, (struct sockaddr *)&address, sizeof address.sun_family + 1 + strlen(name)) &&
           !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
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
    const char *name = getenv(FINISHER_VARIABLE);
    int fd = name ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    unsigned char answer;
    /* It reads nothing from stdin before its first answer. */
    if (fd > 2 && connect_to_own(fd, name) && send_streams(fd) && read(fd, &answer, 1) == 1) {
        if (read(fd, &answer, 1) == 1)
            _exit(answer);
        fputs("gpuhook: it was killed while it prepared the container; start that again\n", stderr);
        _exit(1);
    }
    if (fd >= 0)
        close(fd);
}
