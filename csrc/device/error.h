/* How a failed call ends: peers are told, have stopped, and the host knows why. */
#pragma once

#include "device/wait.h"

/* How long a killed process's kernel may run on after its sockets have closed. */
#define TCCL_DEATH_GRACE_NS 300000000U
/* How long a report of a mismatch waits for the ranks that have not announced yet. */
#define TCCL_STRAGGLER_GRACE_NS 200000000U
/* How long a store may be in flight, many times over. A failed call waits that long for those that
 * no call pays a fence for: a reader's entry, and the results of CTAs that have left, which must
 * not land on the NaNs. */
#define TCCL_UNFENCED_GRACE_NS 1000000U
/* A peer that is inside a call ends it without anybody's help, so only a fault reaches this. */
#define TCCL_STOPPING_LIMIT_NS 60000000000U

TCCL_COLD void tccl_spread_error(const tccl_dev_comm *comm, const tccl_cta *cta, uint64_t error) {
  if (tccl_thread() == 0) {
    tccl_swap_if(&comm->state->stopped, 0, error);
    tccl_set_bits(&comm->state->busy, TCCL_BARRED);
  }
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(comm->ranks)) {
    tccl_store_relaxed(&tccl_pad_of(cta, rank)->error, error);
    tccl_wake(tccl_pad_of(cta, rank));
  }
}

/* Every bit set is a NaN in each floating type. */
TCCL_COLD void tccl_poison(char *buffer, tccl_range range) {
  TCCL_ROLLED
  for (uint64_t at = range.begin + tccl_thread(); at < range.end; at += tccl_threads()) {
    buffer[at] = (char)-1;
  }
}

TCCL_COLD void tccl_poison_output(const tccl_launch *launch) {
  TCCL_ROLLED
  for (unsigned part = 0; part < TCCL_MAX_RANKS; part++) {
    tccl_poison(launch->buffers[TCCL_OUTPUT], launch->poisoned[part]);
  }
}

/* For one thread. The first error stands. */
TCCL_COLD void tccl_report(const tccl_dev_comm *comm, uint64_t error) {
  if (!tccl_load_relaxed(&comm->mailbox->error)) tccl_publish(&comm->mailbox->error, error);
}

/* Whether none of that rank's CTAs is inside this call. One that is past it was inside. */
TCCL_COLD bool tccl_is_outside(const tccl_signal_pad *own, uint64_t epoch, unsigned rank) {
  TCCL_ROLLED
  for (unsigned index = 0; index < TCCL_MAX_CTAS; index++) {
    if (tccl_load_relaxed(&own->entered[index][rank]) < epoch) continue;
    if (tccl_consume(&own->done[index][rank]) < 2 * epoch) return false;
  }
  return true;
}

/* The allocator may hand this rank's buffers on as soon as the call ends, so no peer may be left
 * that can still touch them. A peer writes `entered` and then reads the error; this rank has
 * written the error and now reads `entered`. So the peer stays out, or is waited for. */
TCCL_COLD void tccl_await_stopped_peers(const tccl_dev_comm *comm, const tccl_cta *cta) {
  tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  uint32_t inside = tccl_first_warp_peers(comm);
  tccl_wait wait = TCCL_ZEROS;
  uint64_t limit_ns = TCCL_STOPPING_LIMIT_NS;
  while (inside) {
    TCCL_FOR_OWN_RANKS(rank, inside) {
      if (tccl_is_outside(own, cta->epoch, rank)) inside &= ~tccl_rank_bit(rank);
    }
    if (!inside || !tccl_pause(&wait.backoff, own)) continue;
    uint64_t waited_ns = tccl_waited_ns(&wait);
    if (waited_ns > limit_ns) return;
    if (!(inside & ~tccl_load_relaxed(&comm->mailbox->gone))) {
      limit_ns = tccl_min(limit_ns, waited_ns + TCCL_DEATH_GRACE_NS);
    }
  }
}

/* The host words its message from every rank's last two announcements. */
TCCL_COLD void tccl_copy_announcements(const tccl_dev_comm *comm, const tccl_cta *cta,
                                       uint64_t error) {
  tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  uint64_t grace_ns = tccl_cause_of(error) == TCCL_MISMATCH ? TCCL_STRAGGLER_GRACE_NS : 0;
  tccl_wait wait = TCCL_ZEROS;
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(comm->ranks)) {
    const uint64_t *last_word =
        &own->announcements[tccl_parity(cta->epoch)][rank][TCCL_ANNOUNCEMENT_WORDS - 1];
    while (tccl_tag_of(tccl_load_relaxed(last_word)) != tccl_tag(cta->epoch) &&
           tccl_waited_ns(&wait) < grace_ns) {
      tccl_pause(&wait.backoff, own);
    }
    TCCL_ROLLED
    for (unsigned parity = 0; parity < 2; parity++) {
      TCCL_ROLLED
      for (unsigned word = 0; word < TCCL_ANNOUNCEMENT_WORDS; word++) {
        tccl_store_relaxed(&comm->mailbox->announcements[parity][rank][word],
                           tccl_load_relaxed(&own->announcements[parity][rank][word]));
      }
    }
  }
}

/* For all threads of the call's last CTA, once the others have left. */
TCCL_COLD void tccl_end_in_failure(const tccl_launch *launch, tccl_cta *cta, uint64_t error) {
  const tccl_dev_comm *comm = &launch->comm;
  tccl_spread_error(comm, cta, error);
  bool reachable = !tccl_is_ll(launch->signature.algorithm) &&
                   launch->locations[TCCL_INPUT].slot != TCCL_UNSHARED_SLOT &&
                   launch->locations[TCCL_OUTPUT].slot != TCCL_UNSHARED_SLOT;
  tccl_fence(); /* the error's stores before the loads of `entered` */
  for (tccl_wait grace = TCCL_ZEROS; tccl_waited_ns(&grace) < TCCL_UNFENCED_GRACE_NS;) continue;
  if (reachable) tccl_await_stopped_peers(comm, cta);
  tccl_copy_announcements(comm, cta, error);
  tccl_sync();
  tccl_poison_output(launch);
  if (tccl_thread() == 0) {
    tccl_store_relaxed(&comm->mailbox->epoch, cta->epoch);
    tccl_report(comm, error);
  }
}
