/* Every byte that engines share with peers or with the host, and where it lies. */
#pragma once

#include <assert.h>
#include <stdalign.h>

#include "base/numbers.h"
#include "plan/algorithms.h"

enum {
  TCCL_MAX_SEGMENTS = 4096,
  TCCL_CHANNEL_LANES = 64,
  TCCL_PIECE_BYTES = 512 << 10, /* the most that a lane's slot holds */
  TCCL_CHANNEL_SLOTS = 2,
  TCCL_LL_SLOT_BYTES = 2 * TCCL_LL_BYTES, /* half of it is tags */
  TCCL_LL_MESSAGE_BYTES = 128 << 10,      /* the longest message that travels as LL packets */
  TCCL_ANNOUNCEMENT_WORDS = 16,
};

/* Only 8 bytes arrive as one, so each word holds 32 bits of data under its call's tag. Tags are
 * never zero and come round every 2^31 calls; LL buffers are cleared twice as often. */
#define TCCL_TAG_PERIOD (1ULL << 31)
#define TCCL_CLEAR_PERIOD (TCCL_TAG_PERIOD / 2)

TCCL_PURE uint32_t tccl_tag(uint64_t epoch) { return (uint32_t)(epoch | TCCL_TAG_PERIOD); }
TCCL_PURE uint64_t tccl_ll_packet(uint32_t data, uint32_t tag) {
  return (uint64_t)tag << 32 | data;
}
TCCL_PURE uint32_t tccl_tag_of(uint64_t word) { return (uint32_t)(word >> 32); }

/* Announcements and LL buffers alternate, so a rank one call ahead overwrites nothing unread. */
TCCL_PURE unsigned tccl_parity(uint64_t epoch) { return epoch & 1; }

/* What all ranks of a call must agree on. */
typedef struct tccl_signature {
  uint8_t collective, dtype, op;
  union {
    uint8_t root;
    uint8_t form; /* of a collective without a root: bits of tccl_form, or TCCL_PACED */
  };
  uint32_t place;       /* among the eager calls, or with TCCL_CAPTURED in its capture */
  uint64_t count;       /* for uneven blocks their sum; 0 where they are private */
  uint32_t blocks_hash; /* of uneven blocks, parts or pacing; see also TCCL_UNSHARDED */
  uint16_t ctas;
  uint16_t algorithm;
} tccl_signature;

#define TCCL_PACED (1U << 7)
#define TCCL_CAPTURED (1U << 31)

/* A pulled all_reduce has in its `blocks_hash` what else decides a CTA's work: its norm's width,
 * and this bit, which follows from TCCL_CALL_ALONE. */
#define TCCL_UNSHARDED (1U << 31)

/* A buffer, as a segment's slot and an offset in it. */
#define TCCL_PLAIN_SLOT 0U /* the offset is an address that holds for every rank */
#define TCCL_UNSHARED_SLOT 0xffffU

typedef struct tccl_announcement {
  tccl_signature signature;
  double factor;
  uint64_t buffers[2];  /* by tccl_buffer */
  uint64_t block_bytes; /* private counts: what the sender has for the reader */
  uint32_t rounds;      /* that the sender's staged program needs; see also tccl_pull_copies */
  uint32_t listed;      /* as in its launch: that buffer's place is of the reader's block */
} tccl_announcement;

static_assert(sizeof(tccl_announcement) == TCCL_ANNOUNCEMENT_WORDS * sizeof(uint32_t),
              "an announcement fills its words");

/* Why a group stopped, in one word that is never zero. */
typedef enum tccl_cause {
  TCCL_NO_CAUSE,
  TCCL_MISMATCH,
  TCCL_WRONG_SIZE, /* a sender's block or message is not what its receiver expects */
  TCCL_TIMEOUT,
  TCCL_GONE,
  TCCL_OVERLAP,
  TCCL_HOST_FAILURE, /* an abort or an error, which the host has put into words */
  TCCL_SUSPENDED,
  TCCL_DESTROYED,
  TCCL_BAD_EXPERT,
  TCCL_TOO_MANY_ROWS, /* for a rank's experts */
} tccl_cause;

TCCL_PURE uint64_t tccl_error_code(tccl_cause cause, unsigned rank, uint32_t culprits) {
  return (uint64_t)cause << 40 | (uint64_t)rank << 32 | culprits;
}
TCCL_PURE tccl_cause tccl_cause_of(uint64_t error) { return (tccl_cause)(error >> 40); }
TCCL_PURE unsigned tccl_origin_of(uint64_t error) { return (uint8_t)(error >> 32); }
TCCL_PURE uint32_t tccl_culprits_of(uint64_t error) { return (uint32_t)error; }

/* The start of a workspace. Peers write it and its owner polls it; arrays are by the writer's CTA
 * and rank. */
typedef struct tccl_signal_pad {
  uint64_t announcements[2][TCCL_MAX_RANKS][TCCL_ANNOUNCEMENT_WORDS];
  uint64_t entered[TCCL_MAX_CTAS][TCCL_MAX_RANKS];  /* the last epoch in which it may touch ours */
  uint64_t done[TCCL_MAX_CTAS][TCCL_MAX_RANKS];     /* 2 * epoch, plus 1 if that CTA failed */
  uint64_t progress[TCCL_MAX_CTAS][TCCL_MAX_RANKS]; /* staged or paced rounds, ever */
  uint64_t seals[TCCL_MAX_RANKS][TCCL_CHANNEL_LANES][TCCL_CHANNEL_SLOTS];
  uint64_t drained[TCCL_MAX_RANKS][TCCL_CHANNEL_LANES][TCCL_CHANNEL_SLOTS]; /* our pieces, so far */
  uint64_t message_tags[TCCL_MAX_RANKS][TCCL_CHANNEL_SLOTS]; /* on the CPU, which has one lane */
  uint64_t barriers[TCCL_MAX_RANKS];                         /* entered on the host, ever */
  uint64_t calls_before_barrier[2][TCCL_MAX_RANKS];          /* by the barrier's parity */
  alignas(TCCL_CUT_BYTES) uint64_t error;
  alignas(TCCL_CUT_BYTES) uint32_t doorbell; /* where the CPU engine sleeps */
} tccl_signal_pad;

/* A workspace is the signal pad, two sets of LL buffers, slots for LL messages, two Lamport
 * buffers, staging, and a channel from each rank. All before the staging starts as zeros. */
typedef struct tccl_layout {
  uint32_t staging_offset, channel_bytes;
  uint64_t channels_offset, bytes;
} tccl_layout;

TCCL_PURE uint32_t tccl_ll_offset(unsigned ranks, unsigned parity, unsigned slot) {
  return (uint32_t)sizeof(tccl_signal_pad) + (parity * ranks + slot) * TCCL_LL_SLOT_BYTES;
}

TCCL_PURE uint32_t tccl_ll_message_offset(unsigned ranks, unsigned sender, unsigned turn) {
  return tccl_ll_offset(ranks, 2, 0) +
         (sender * TCCL_CHANNEL_SLOTS + turn) * 2 * TCCL_LL_MESSAGE_BYTES;
}

TCCL_PURE uint32_t tccl_lamport_offset(unsigned ranks, unsigned parity) {
  return tccl_ll_message_offset(ranks, ranks, 0) + parity * TCCL_LAMPORT_BYTES;
}

TCCL_PURE tccl_layout tccl_lay_out(unsigned ranks, uint64_t staging_bytes, uint32_t channel_bytes) {
  tccl_layout layout;
  layout.staging_offset = tccl_lamport_offset(ranks, 2);
  layout.channel_bytes = channel_bytes;
  layout.channels_offset = layout.staging_offset + staging_bytes;
  layout.bytes = layout.channels_offset + (uint64_t)channel_bytes * ranks;
  return layout;
}

/* Of each slot, in a channel that has that many lanes. */
TCCL_PURE uint32_t tccl_piece_bytes(const tccl_layout *layout, unsigned lanes) {
  uint32_t most = layout->channel_bytes / (lanes * TCCL_CHANNEL_SLOTS);
  return (uint32_t)tccl_round_down(tccl_min(most, TCCL_PIECE_BYTES), TCCL_CUT_BYTES);
}

/* X(NAME, name), as the statistics count calls. The channels come last. */
/* clang-format off */
#define TCCL_PATHS(X) \
  X(ONE_SHOT, one_shot) X(TWO_SHOT, two_shot) X(DIRECT, direct) X(TMA_REDUCE, tma_reduce) \
  X(STAGED, staged) X(CHANNEL, channel)
#define TCCL_STAGING_REASONS(X) \
  X(PEER, peer) X(OPTION, option) X(FIRST_USE, first_use) X(MAPPING, mapping) \
  X(UNREGISTERED, unregistered) X(REFUSED, refused) X(LIMIT, limit)
/* clang-format on */

#define TCCL_ENUMERATE_PATH(NAME, name) TCCL_PATH_##NAME,
#define TCCL_ENUMERATE_REASON(NAME, name) TCCL_BECAUSE_##NAME,
typedef enum tccl_path { TCCL_PATHS(TCCL_ENUMERATE_PATH) TCCL_PATH_COUNT } tccl_path;
typedef enum tccl_reason {
  TCCL_STAGING_REASONS(TCCL_ENUMERATE_REASON) TCCL_REASON_COUNT
} tccl_reason;

typedef struct tccl_tally {
  uint64_t calls, bytes;
} tccl_tally;

typedef struct tccl_counters {
  tccl_tally paths[TCCL_PATH_COUNT];
  tccl_tally staged_because[TCCL_REASON_COUNT];
  uint64_t unaligned_bytes, gated_calls, pulled_calls;
} tccl_counters;

/* By direction (1 to send), peer and lane. */
typedef struct tccl_cursors {
  uint64_t pieces[2][TCCL_MAX_RANKS][TCCL_CHANNEL_LANES];
  uint64_t busy[2][TCCL_MAX_RANKS][TCCL_CHANNEL_LANES];
} tccl_cursors;

/* What a rank's engine keeps between calls. It lives in the engine's memory, not in a launch, so
 * that graph replays advance it, and it outlives a group that a graph has captured. */
typedef struct tccl_state {
  alignas(TCCL_CUT_BYTES) uint64_t epoch; /* of the last call that ended */
  uint64_t stopped;                       /* an error */
  uint64_t busy;
  uint64_t rounds;     /* staged or paced rounds so far */
  uint32_t departures; /* of the running call's CTAs */
  uint32_t last_place; /* of the last eager call that succeeded */
  char *workspaces[TCCL_MAX_RANKS];
  tccl_counters counters;
  tccl_cursors cursors;
  uint32_t window_passes[TCCL_MAX_WINDOWS]; /* by the CTAs of a paced call */
} tccl_state;

/* The busy word's high half follows the epoch. Its low half is zero between calls; otherwise it
 * names the launch that is running, or says that none may start, or both. */
#define TCCL_BARRED (1U << 31)
TCCL_PURE uint64_t tccl_idle_after(uint64_t epoch) { return epoch << 32; }
TCCL_PURE uint32_t tccl_holder(uint32_t launch) { return (launch << 1 | 1) & ~TCCL_BARRED; }

/* Written by the host's mapping thread. */
typedef struct tccl_segment_table {
  uint64_t granted[TCCL_MAX_SEGMENTS]; /* the generation of ours that every peer has mapped */
  uint64_t bases[TCCL_MAX_RANKS][TCCL_MAX_SEGMENTS];
} tccl_segment_table;

/* What a wait is for. A relayed result may be late through no fault of the rank that relays it. */
typedef enum tccl_wait_kind {
  TCCL_IN_COLLECTIVE,
  TCCL_IN_RELAY,
  TCCL_IN_RECV,
  TCCL_IN_SEND,
  TCCL_WAIT_KINDS
} tccl_wait_kind;

/* Waits that have lasted long enough for a warning. The host clears what it has logged. */
typedef struct tccl_long_waits {
  uint64_t any; /* published after the rest */
  uint64_t waited_ns[TCCL_WAIT_KINDS][TCCL_MAX_RANKS];
  uint64_t epoch;                                                /* of the collective */
  uint64_t signature[sizeof(tccl_signature) / sizeof(uint32_t)]; /* as this rank announced it */
} tccl_long_waits;

/* Host memory through which host and engine talk without a CUDA call. */
typedef struct tccl_mailbox {
  uint64_t stop;       /* to the engine: an error */
  uint64_t gone;       /* to the engine: ranks that will never answer */
  uint64_t warning_ns; /* to the engine: when a wait first counts as long, or 0 for never */

  uint64_t error; /* to the host; published after what follows */
  uint64_t epoch; /* of the failed collective, or 0 */
  uint64_t announcements[2][TCCL_MAX_RANKS][TCCL_ANNOUNCEMENT_WORDS];
  uint64_t sent_bytes[TCCL_MAX_RANKS], expected_bytes[TCCL_MAX_RANKS];

  tccl_long_waits long_waits; /* to the host */

  /* To the host, before `error`: what a mixture of experts has found. */
  uint64_t bad_choice;                   /* its index among the expert ids */
  uint64_t lacking_rows[TCCL_MAX_RANKS]; /* those that the rank needs, above those that it has */
} tccl_mailbox;
