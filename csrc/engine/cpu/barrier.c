/* A barrier with flags of its own, apart from the collectives' handshake. */
#include "engine/cpu/primitives.h"
#include "engine/cpu/run.h"

#include "device/error.h"

/* No rank gets two barriers ahead of another, so two sets of counts suffice. */
bool tccl_cpu_barrier(const tccl_dev_comm *comm, uint64_t number, uint64_t *calls) {
  tccl_cta cta = {0};
  tccl_begin_cta(comm, &cta, 0, false);
  uint32_t all = tccl_all_ranks(comm->ranks);
  TCCL_FOR_RANKS(rank, all) {
    tccl_signal_pad *peer = tccl_pad_of(&cta, rank);
    tccl_store_relaxed(&peer->calls_before_barrier[number % 2][comm->rank], *calls);
    tccl_publish(&peer->barriers[comm->rank], number);
    tccl_wake(peer);
  }
  const tccl_signal_pad *own = tccl_pad_of(&cta, comm->rank);
  tccl_await_flags(comm, &cta, own->barriers, all, number);
  if (cta.error) {
    tccl_report(comm, cta.error);
    return false;
  }
  TCCL_FOR_RANKS(rank, all) {
    *calls = tccl_min(*calls, tccl_load_relaxed(&own->calls_before_barrier[number % 2][rank]));
  }
  tccl_tally_call(&comm->state->counters.paths[TCCL_PATH_ONE_SHOT], 0);
  return true;
}
