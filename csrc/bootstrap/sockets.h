/* Sockets in the abstract namespace, which leave nothing on disk. None blocks. */
#pragma once

#include <sys/types.h>

#include "include/tccl.h"

/* Each returns a socket, or -1 with errno set. A process of another user is ECONNREFUSED. */
int tccl_socket_listen(uint64_t name);
int tccl_socket_accept(int listener);
int tccl_socket_connect(uint64_t name);

/* One packet, with a descriptor unless that is -1. They return as sendmsg and recvmsg do. */
ssize_t tccl_socket_send(int socket, const void *packet, size_t bytes, int descriptor);
ssize_t tccl_socket_receive(int socket, void *packet, size_t capacity, int *descriptor);

/* Closes it unless it is -1, which it then is. */
void tccl_close(int *descriptor);
