/* Links: a Unix socket each way between this process and each peer process, for all groups. They
 * carry notes and descriptors, and their end says that the peer has died. */
#ifndef TCCL_GROUP_LINKS_H
#define TCCL_GROUP_LINKS_H

#include "include/tccl.h"

enum { TCCL_MAX_LINKS = 64 };

/* All that a peer needs to connect. Both numbers are random. */
typedef struct tccl_endpoint {
  uint64_t process; /* names the socket */
  uint64_t token[2];
} tccl_endpoint;

typedef enum tccl_note_kind {
  TCCL_NOTE_HELLO,
  TCCL_NOTE_WORKSPACE, /* with the descriptor of the sender's host workspace */
  TCCL_NOTE_CONNECTED, /* the sender has mapped the receiver's CUDA workspace */
  TCCL_NOTE_FAILED,
  TCCL_NOTE_CLOSING, /* the sender destroys the group, but still has work in flight */
  TCCL_NOTE_LEAVING,
  /* The rest are for the mapping thread. */
  TCCL_NOTE_SHARE, /* from this process: a segment waits to be offered */
  TCCL_NOTE_OFFER, /* an allocation, whose handle is in the store, or a piece with its descriptor */
  TCCL_NOTE_MAPPED,
  TCCL_NOTE_REFUSED,
  TCCL_NOTE_TRIMMED, /* from this process: it has closed some of its peers' memory */
  TCCL_NOTE_RETRY,   /* what the sender has refused, it may be able to map now */
  TCCL_NOTE_RELEASE, /* from this process: tell the holders that a segment is retired */
  TCCL_NOTE_RETIRE,
  TCCL_NOTE_CLOSED,
  TCCL_NOTE_DEATH,   /* from this process: a link has ended */
  TCCL_NOTE_PARTING, /* from this process: a group with that peer is gone */
} tccl_note_kind;

/* One side of a rank's ledger, as far as it concerns one peer. */
typedef struct tccl_account {
  uint64_t collectives, barriers, sent, received, from_anyone;
  bool captured_messages;
} tccl_account;

typedef struct tccl_note {
  uint32_t kind;
  uint32_t side, from_rank, to_rank;
  uint64_t group;
  union {
    tccl_endpoint hello;
    uint64_t verdict;
    tccl_account accounts[2]; /* by side */
    struct {
      uint32_t slot, generation, memory_kind;
      uint64_t offset, bytes, total_bytes, holders;
    };
  };
  char text[1024];
} tccl_note;

typedef struct tccl_link {
  uint64_t process;
  unsigned index; /* below TCCL_MAX_LINKS; reused after the process has died */
} tccl_link;

/* Both run on the thread that calls tccl_links_serve. `note` owns the descriptor, if it is not -1.
 */
typedef struct tccl_link_handlers {
  void (*note)(tccl_link from, const tccl_note *note, int descriptor);
  void (*death)(tccl_link link);
} tccl_link_handlers;

/* Starts listening, unless this process already does. */
tccl_status tccl_links_listen(tccl_endpoint *own);

/* Handles what arrives within `wait_ms`. For one thread. */
void tccl_links_serve(const tccl_link_handlers *handlers, int wait_ms);

/* Succeeds for a process that has died, too. */
tccl_status tccl_link_connect(const tccl_endpoint *peer, tccl_link *link);

bool tccl_link_alive(uint64_t process);

/* Sets `*heard` if the peer has connected too. Fails while connections cannot be accepted. */
tccl_status tccl_link_heard(uint64_t process, bool *heard);

/* The process on a link, or 0. */
uint64_t tccl_link_process(unsigned index);

/* `descriptor` may be -1, and stays the caller's. Notes arrive in order, however long the peer
 * takes to read them. Only one to a dead process is dropped. */
void tccl_link_send(uint64_t process, const tccl_note *note, int descriptor);

/* Before a fork, and after it in the parent. */
void tccl_links_lock(void);
void tccl_links_unlock(void);

/* After it in the child, whose copies of the sockets would hide its parent's death. */
void tccl_links_disown(void);

#endif
