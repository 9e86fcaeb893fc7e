#include "bootstrap/sockets.h"

#include <errno.h>
#include <inttypes.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK };

typedef struct descriptor_space {
  alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(int))];
} descriptor_space;

void tccl_close(int *descriptor) {
  int error = errno;
  if (*descriptor >= 0) close(*descriptor);
  *descriptor = -1;
  errno = error;
}

static socklen_t address_of(uint64_t name, struct sockaddr_un *address) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  int length =
      snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "tccl-%016" PRIx64, name);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static int if_same_user(int connected) {
  struct ucred peer;
  socklen_t bytes = sizeof peer;
  if (connected < 0) return -1;
  if (!getsockopt(connected, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) && peer.uid == geteuid()) {
    return connected;
  }
  close(connected);
  errno = ECONNREFUSED;
  return -1;
}

int tccl_socket_listen(uint64_t name) {
  struct sockaddr_un address;
  socklen_t bytes = address_of(name, &address);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0);
  if (listener < 0) return -1;
  if (bind(listener, (struct sockaddr *)&address, bytes) || listen(listener, SOMAXCONN)) {
    tccl_close(&listener);
  }
  return listener;
}

int tccl_socket_accept(int listener) { return if_same_user(accept4(listener, NULL, NULL, FLAGS)); }

int tccl_socket_connect(uint64_t name) {
  struct sockaddr_un address;
  socklen_t bytes = address_of(name, &address);
  int connected = socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0);
  if (connected < 0) return -1;
  if (connect(connected, (struct sockaddr *)&address, bytes)) tccl_close(&connected);
  return if_same_user(connected);
}

ssize_t tccl_socket_send(int socket, const void *packet, size_t bytes, int descriptor) {
  struct iovec data = {(void *)packet, bytes};
  descriptor_space space = {{0}};
  struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  if (descriptor >= 0) {
    message.msg_control = space.bytes;
    message.msg_controllen = sizeof space;
    struct cmsghdr *header = (struct cmsghdr *)space.bytes;
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL);
}

ssize_t tccl_socket_receive(int socket, void *packet, size_t capacity, int *descriptor) {
  struct iovec data = {packet, capacity};
  descriptor_space space;
  /* Without the padding, so that no second descriptor fits. */
  struct msghdr message = {.msg_iov = &data,
                           .msg_iovlen = 1,
                           .msg_control = space.bytes,
                           .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t bytes = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  const struct cmsghdr *header = bytes < 0 ? NULL : CMSG_FIRSTHDR(&message);
  *descriptor = -1;
  if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
    memcpy(descriptor, CMSG_DATA(header), sizeof *descriptor);
  }
  return bytes;
}
