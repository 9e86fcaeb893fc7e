/* The thread that maps and unmaps memory for all groups. It takes control messages in order. */
#pragma once

#include "bootstrap/control.h"

/* The descriptor is closed after it. */
typedef void tccl_mapper_handler(tccl_peer_process from, const tccl_control_message *message,
                                 int descriptor);

tccl_status tccl_mapper_start(tccl_mapper_handler *handler);

/* Takes the descriptor. For a message from this process, `from` is the peer concerned, if any. */
void tccl_mapper_post(tccl_peer_process from, const tccl_control_message *message, int descriptor);

/* Waits until the messages posted so far are done. */
void tccl_mapper_settle(void);

/* In a forked child. */
void tccl_mapper_disown(void);
