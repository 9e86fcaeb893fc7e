/* How a failed call ends: peers are told, have stopped, and the host knows why. */
#ifndef TCCL_ENGINE_PROTOCOL_FAILURE_H
#define TCCL_ENGINE_PROTOCOL_FAILURE_H

#include "engine/protocol/wait.h"

/* How long a killed process's kernel may run on after its link has closed. */
#define TCCL_DEATH_GRACE_NS 300000000U
/* How long a report of a mismatch waits for the ranks that have not announced yet. */
#define TCCL_STRAGGLER_GRACE_NS 200000000U
/* A peer that is inside a call ends it without anybody's help, so only a fault reaches this. */
#define TCCL_STOPPING_LIMIT_NS 60000000000U

TCCL_COLD void tccl_spread_verdict(const tccl_site *site, const tccl_cta *cta, uint64_t verdict) {
  if (tccl_thread() == 0) {
    tccl_swap_if(&site->state->stopped, 0, verdict);
    tccl_set_bits(&site->state->busy, TCCL_BARRED);
  }
  TCCL_FOR_RANKS(rank, tccl_served_ranks(site->ranks)) {
    tccl_store_relaxed(&tccl_control_of(cta, rank)->verdict, verdict);
    tccl_wake(tccl_control_of(cta, rank));
  }
}

/* Every bit set is a NaN in each floating type. */
TCCL_COLD void tccl_poison(char *buffer, tccl_range range) {
  for (uint64_t at = range.begin + tccl_thread(); at < range.end; at += tccl_threads()) {
    buffer[at] = (char)-1;
  }
}

TCCL_COLD void tccl_poison_output(const tccl_launch *launch) {
  tccl_poison(launch->buffers[TCCL_OUTPUT], launch->poisoned[0]);
  tccl_poison(launch->buffers[TCCL_OUTPUT], launch->poisoned[1]);
}

/* For one thread. The first verdict stands. */
TCCL_COLD void tccl_report(const tccl_site *site, uint64_t verdict) {
  if (!tccl_load_relaxed(&site->mailbox->verdict)) tccl_publish(&site->mailbox->verdict, verdict);
}

/* Whether none of that rank's CTAs is inside this call. One that is past it was inside. */
TCCL_COLD bool tccl_is_outside(const tccl_control *own, uint64_t epoch, unsigned rank) {
  for (unsigned index = 0; index < TCCL_MAX_CTAS; index++) {
    if (tccl_load_relaxed(&own->entered[index][rank]) < epoch) continue;
    if (tccl_consume(&own->done[index][rank]) < 2 * epoch) return false;
  }
  return true;
}

/* The allocator may hand this rank's buffers on as soon as the call ends, so no peer may be left
 * that can still touch them. A peer writes `entered` and then reads the verdict; this rank has
 * written the verdict and now reads `entered`. So the peer stays out, or is waited for. */
TCCL_COLD void tccl_await_stopped_peers(const tccl_site *site, const tccl_cta *cta) {
  tccl_control *own = tccl_control_of(cta, site->rank);
  tccl_fence(); /* the verdict's stores before the loads of `entered` */
  uint32_t inside = tccl_served_peers(site);
  tccl_wait wait = TCCL_ZEROS;
  uint64_t limit_ns = TCCL_STOPPING_LIMIT_NS;
  while (inside) {
    TCCL_FOR_RANKS(rank, inside) {
      if (tccl_is_outside(own, cta->epoch, rank)) inside &= ~tccl_rank_bit(rank);
    }
    if (!inside || !tccl_pause(&wait.patience, own)) continue;
    uint64_t waited_ns = tccl_waited_ns(&wait);
    if (waited_ns > limit_ns) return;
    if (!(inside & ~tccl_load_relaxed(&site->mailbox->gone))) {
      limit_ns = tccl_min(limit_ns, waited_ns + TCCL_DEATH_GRACE_NS);
    }
  }
}

/* The host words its message from every rank's last two announcements. */
TCCL_COLD void tccl_copy_announcements(const tccl_site *site, const tccl_cta *cta,
                                       uint64_t verdict) {
  tccl_control *own = tccl_control_of(cta, site->rank);
  uint64_t grace_ns = tccl_cause_of(verdict) == TCCL_MISMATCH ? TCCL_STRAGGLER_GRACE_NS : 0;
  tccl_wait wait = TCCL_ZEROS;
  TCCL_FOR_RANKS(rank, tccl_served_ranks(site->ranks)) {
    const uint64_t *last_word =
        &own->announcements[tccl_parity(cta->epoch)][rank][TCCL_ANNOUNCEMENT_WORDS - 1];
    while (tccl_tag_of(tccl_load_relaxed(last_word)) != tccl_tag(cta->epoch) &&
           tccl_waited_ns(&wait) < grace_ns) {
      tccl_pause(&wait.patience, own);
    }
    for (unsigned parity = 0; parity < 2; parity++) {
      for (unsigned word = 0; word < TCCL_ANNOUNCEMENT_WORDS; word++) {
        tccl_store_relaxed(&site->mailbox->announcements[parity][rank][word],
                           tccl_load_relaxed(&own->announcements[parity][rank][word]));
      }
    }
  }
}

/* For all threads of the call's last CTA, once the others have left. */
TCCL_COLD void tccl_end_in_failure(const tccl_launch *launch, tccl_cta *cta, uint64_t verdict) {
  const tccl_site *site = &launch->site;
  tccl_spread_verdict(site, cta, verdict);
  bool reachable = !launch->signature.shots &&
                   launch->locations[TCCL_INPUT].slot != TCCL_UNSHARED_SLOT &&
                   launch->locations[TCCL_OUTPUT].slot != TCCL_UNSHARED_SLOT;
  if (reachable) tccl_await_stopped_peers(site, cta);
  tccl_copy_announcements(site, cta, verdict);
  tccl_sync();
  tccl_poison_output(launch);
  if (tccl_thread() == 0) {
    tccl_store_relaxed(&site->mailbox->epoch, cta->epoch);
    tccl_report(site, verdict);
  }
}

#endif
