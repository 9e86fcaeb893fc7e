/* A barrier with flags of its own, apart from the collectives' handshake. */
#include "engine/cpu/engine.h"
#include "engine/cpu/primitives.h"

#include "engine/protocol/failure.h"

/* No rank gets two barriers ahead of another, so two sets of counts suffice. */
bool tccl_cpu_barrier(const tccl_site *site, uint64_t number, uint64_t *calls) {
  tccl_cta cta = {0};
  tccl_begin_cta(site, &cta, 0, false);
  uint32_t all = tccl_all_ranks(site->ranks);
  TCCL_FOR_RANKS(rank, all) {
    tccl_control *peer = tccl_control_of(&cta, rank);
    tccl_store_relaxed(&peer->calls_before_barrier[number % 2][site->rank], *calls);
    tccl_publish(&peer->barriers[site->rank], number);
    tccl_wake(peer);
  }
  const tccl_control *own = tccl_control_of(&cta, site->rank);
  tccl_await_flags(site, &cta, own->barriers, all, number);
  if (cta.verdict) {
    tccl_report(site, cta.verdict);
    return false;
  }
  TCCL_FOR_RANKS(rank, all) {
    *calls = tccl_min(*calls, tccl_load_relaxed(&own->calls_before_barrier[number % 2][rank]));
  }
  tccl_tally_call(&site->state->counters.paths[TCCL_PATH_ONE_SHOT], 0);
  return true;
}
