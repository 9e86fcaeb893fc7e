#include "comm/unmatched.h"

#include <string.h>

static tccl_peer_counts counts_with(const tccl_engine *engine, unsigned peer) {
  const tccl_op_counts *counts = &engine->counts;
  return (tccl_peer_counts){counts->collectives,          counts->barriers,
                            counts->messages[true][peer], counts->messages[false][peer],
                            counts->from_anyone,          counts->captured_messages};
}

void tccl_send_counts(tccl_engine *const *engines, tccl_control_kind kind) {
  const tccl_bootstrap *bootstrap = engines[0]->config.bootstrap;
  TCCL_FOR_RANKS(peer, tccl_peers_of(bootstrap)) {
    tccl_control_message message = {.kind = kind};
    for (unsigned e = 0; e < TCCL_ENGINE_COUNT; e++)
      message.counts[e] = counts_with(engines[e], peer);
    tccl_tell(bootstrap, tccl_rank_bit(peer), &message, -1);
  }
}

void tccl_take_counts(tccl_final_counts *finals, const tccl_control_message *message) {
  memcpy(finals->of[message->from_rank], message->counts, sizeof message->counts);
  finals->ranks |= tccl_rank_bit(message->from_rank);
}

static bool exceeds(uint64_t posted, uint64_t final) {
  return tccl_number_of(posted) > tccl_number_of(final) ||
         (tccl_number_of(posted) == tccl_number_of(final) && posted != final);
}

/* What of `own` can never be matched, or NULL. */
static const char *unmatched_part(tccl_peer_counts own, tccl_peer_counts final) {
  if (own.collectives > final.collectives || own.barriers > final.barriers) return "a collective";
  if (own.captured_messages || final.captured_messages) return NULL;
  if (exceeds(own.received, final.sent)) return "a recv";
  bool unreceived = final.from_anyone ? tccl_number_of(own.sent) >
                                            tccl_number_of(final.received) + final.from_anyone
                                      : exceeds(own.sent, final.received);
  return unreceived ? "a send" : NULL;
}

static bool outnumbers_all_senders(const tccl_final_counts *finals, const tccl_engine *engine) {
  const tccl_bootstrap *bootstrap = engine->config.bootstrap;
  const tccl_op_counts *counts = &engine->counts;
  uint64_t receives = counts->from_anyone;
  if (!receives || finals->ranks != tccl_peers_of(bootstrap)) return false;
  for (unsigned rank = 0; rank < bootstrap->ranks; rank++) {
    receives += tccl_number_of(counts->messages[false][rank]);
  }
  uint64_t sends = tccl_number_of(counts->messages[true][bootstrap->rank]);
  TCCL_FOR_RANKS(peer, finals->ranks)
    sends += tccl_number_of(finals->of[peer][TCCL_CPU_ENGINE].sent);
  return receives > sends;
}

bool tccl_find_unmatched(const tccl_final_counts *finals, tccl_engine *const *engines,
                         tccl_text *cause) {
  const tccl_bootstrap *bootstrap = engines[0]->config.bootstrap;
  /* The engines themselves end a wait for a rank that is gone. */
  TCCL_FOR_RANKS(peer, finals->ranks & ~bootstrap->gone) {
    for (unsigned e = 0; e < TCCL_ENGINE_COUNT; e++) {
      const char *part = unmatched_part(counts_with(engines[e], peer), finals->of[peer][e]);
      if (!part && outnumbers_all_senders(finals, engines[e])) part = "a recv from any rank";
      if (!part) continue;
      tccl_append(cause, "rank %u is destroying the group, and will never meet %s of rank %u", peer,
                  part, bootstrap->rank);
      return true;
    }
  }
  return false;
}
