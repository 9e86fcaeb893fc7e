/* Waiting for a peer, and every way in which a wait ends early. */
#ifndef TCCL_ENGINE_PROTOCOL_WAIT_H
#define TCCL_ENGINE_PROTOCOL_WAIT_H

#include "engine/protocol/cta.h"

/* One thread's wait. Start it as all zeros. */
typedef struct tccl_wait {
  tccl_patience patience;
  bool ended, secondhand;
  uint32_t gone;
  uint64_t began_ns, asked_host_ns;
} tccl_wait;

/* For a result that others work out from every rank's words. They know better whom to blame, so
 * this wait outlasts theirs, and adds no culprit to their verdict. */
TCCL_INLINE tccl_wait tccl_secondhand_wait(void) {
  tccl_wait wait = TCCL_ZEROS;
  wait.secondhand = true;
  return wait;
}

#define TCCL_SECONDHAND_GRACE_NS 1000000000U

/* The mailbox is across PCIe, and thousands of threads may be waiting. */
#define TCCL_MAILBOX_PERIOD_NS 1000000U

TCCL_INLINE void tccl_stop(tccl_cta *cta, uint64_t verdict) {
  tccl_swap_if(&cta->verdict, 0, verdict);
}

/* Stops the CTA if the group has failed. */
TCCL_INLINE void tccl_heed_verdict(const tccl_site *site, tccl_cta *cta) {
  uint64_t standing = tccl_load_relaxed(&tccl_control_of(cta, site->rank)->verdict);
  if (standing) tccl_stop(cta, standing);
}

TCCL_INLINE uint64_t tccl_waited_ns(tccl_wait *wait) {
  uint64_t now_ns = tccl_now_ns();
  if (!wait->began_ns) wait->began_ns = now_ns;
  return now_ns - wait->began_ns;
}

/* A verdict, or 0 to go on waiting for the `awaited` ranks. */
TCCL_INLINE uint64_t tccl_look_around(const tccl_site *site, const tccl_control *own,
                                      tccl_wait *wait, uint32_t awaited) {
  uint64_t verdict = tccl_load_relaxed(&own->verdict);
  if (verdict) return verdict;
  /* Known to be gone before the last poll, so whatever they sent has been seen. */
  if (wait->gone & awaited) return tccl_verdict(TCCL_GONE, site->rank, wait->gone & awaited);

  uint64_t waited_ns = tccl_waited_ns(wait);
  uint64_t grace_ns = wait->secondhand ? tccl_min(waited_ns, TCCL_SECONDHAND_GRACE_NS) : 0;
  if (waited_ns - grace_ns > site->timeout_ns)
    return tccl_verdict(TCCL_TIMEOUT, site->rank, awaited);
  if (waited_ns - wait->asked_host_ns < TCCL_MAILBOX_PERIOD_NS) return 0;
  wait->asked_host_ns = waited_ns;
  wait->gone = (uint32_t)tccl_consume(&site->mailbox->gone);
  return tccl_load_relaxed(&site->mailbox->stop);
}

/* By value, which leaves the caller's wait in registers. */
TCCL_COLD tccl_wait tccl_reconsider(const tccl_site *site, tccl_cta *cta, tccl_wait wait,
                                    uint32_t awaited) {
  uint64_t verdict = tccl_load_relaxed(&cta->verdict);
  if (!verdict) verdict = tccl_look_around(site, tccl_control_of(cta, site->rank), &wait, awaited);
  if (!verdict) return wait;
  tccl_stop(cta, verdict);
  if (!wait.secondhand) tccl_or(&cta->awaited, awaited);
  wait.ended = true;
  return wait;
}

/* Call it after each poll that found ranks missing. False once the CTA has a reason to stop. */
TCCL_INLINE bool tccl_keep_waiting(const tccl_site *site, tccl_cta *cta, tccl_wait *wait,
                                   uint32_t awaited) {
  if (!tccl_pause(&wait->patience, tccl_control_of(cta, site->rank))) return true;
  *wait = tccl_reconsider(site, cta, *wait, awaited);
  return !wait->ended;
}

/* Waits until flags[rank] has reached `least` for each of `ranks`, and consumes them. Returns the
 * ranks whose flag was odd. */
TCCL_INLINE uint32_t tccl_await_flags(const tccl_site *site, tccl_cta *cta, const uint64_t *flags,
                                      uint32_t ranks, uint64_t least) {
  tccl_wait wait = TCCL_ZEROS;
  uint32_t odd = 0;
  do {
    TCCL_FOR_RANKS(rank, ranks) {
      uint64_t flag = tccl_consume(&flags[rank]);
      if (flag < least) continue;
      if (flag % 2) odd |= tccl_rank_bit(rank);
      ranks &= ~tccl_rank_bit(rank);
    }
  } while (ranks && tccl_keep_waiting(site, cta, &wait, ranks));
  return odd;
}

/* The same for one flag that another CTA of this rank writes. */
TCCL_INLINE void tccl_await_own_flag(const tccl_site *site, tccl_cta *cta, const uint64_t *flag,
                                     uint64_t least) {
  tccl_wait wait = TCCL_ZEROS;
  while (tccl_consume(flag) < least) {
    if (!tccl_keep_waiting(site, cta, &wait, tccl_rank_bit(site->rank))) return;
  }
}

/* A barrier that tells all threads alike whether the CTA must stop. */
TCCL_INLINE bool tccl_sync_stopped(tccl_cta *cta) {
  return tccl_sync_any(tccl_load_relaxed(&cta->verdict) != 0);
}

/* After a barrier. Each thread times out on its own rank; the verdict names them all. */
TCCL_INLINE uint64_t tccl_cta_verdict(const tccl_site *site, const tccl_cta *cta) {
  uint64_t verdict = cta->verdict;
  bool own_timeout =
      tccl_cause_of(verdict) == TCCL_TIMEOUT && tccl_origin_of(verdict) == site->rank;
  return own_timeout ? verdict | cta->awaited : verdict;
}

TCCL_INLINE void tccl_stop_on_size(const tccl_site *site, tccl_cta *cta, unsigned sender,
                                   uint64_t sent_bytes, uint64_t expected_bytes) {
  tccl_store_relaxed(&site->mailbox->sent_bytes[sender], sent_bytes);
  tccl_store_relaxed(&site->mailbox->expected_bytes[sender], expected_bytes);
  tccl_stop(cta, tccl_verdict(TCCL_WRONG_SIZE, site->rank, tccl_rank_bit(sender)));
}

#endif
