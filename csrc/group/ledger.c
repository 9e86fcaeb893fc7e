#include "group/ledger.h"

#include "group/bulletin.h"
#include "group/failure.h"

/* A tally of messages is one word, so that it is read whole: their count, under a checksum of their
 * tags that ignores their order. */
enum { COUNT_BITS = 44 };

static_assert(sizeof(tccl_traffic) <= TCCL_MAX_RECORD_BYTES, "traffic can be posted");

static uint64_t count_of(uint64_t tally) { return tally & ((1ULL << COUNT_BITS) - 1); }

void tccl_count_message(tccl_side *side, const tccl_message *message) {
  if (message->peer == TCCL_ANY_PEER) {
    side->ledger.from_anyone++;
    return;
  }
  uint64_t tag = side->device == TCCL_HOST ? (uint64_t)message->tag : 0;
  side->ledger.messages[message->send][message->peer] += tccl_hash(&tag, 1) << COUNT_BITS | 1;
}

static tccl_account account_with(const tccl_side *side, unsigned peer) {
  const tccl_ledger *ledger = &side->ledger;
  return (tccl_account){ledger->collectives,          ledger->barriers,
                        ledger->messages[true][peer], ledger->messages[false][peer],
                        ledger->from_anyone,          ledger->captured_messages};
}

void tccl_send_accounts(const tccl_group *group, tccl_note_kind kind) {
  TCCL_FOR_RANKS(peer, tccl_peers_of(group)) {
    tccl_note note = {.kind = kind};
    for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
      note.accounts[s] = account_with(&group->sides[s], peer);
    }
    tccl_tell(group, tccl_rank_bit(peer), &note, -1);
  }
}

void tccl_take_accounts(tccl_group *group, const tccl_note *note) {
  for (unsigned s = 0; s < TCCL_SIDE_COUNT; s++) {
    group->sides[s].ledger.final[note->from_rank] = note->accounts[s];
  }
  group->closing |= tccl_rank_bit(note->from_rank);
}

static bool exceeds(uint64_t posted, uint64_t final) {
  return count_of(posted) > count_of(final) ||
         (count_of(posted) == count_of(final) && posted != final);
}

/* What of `own` can never be met, or NULL. */
static const char *unmet_part(tccl_account own, tccl_account final) {
  if (own.collectives > final.collectives || own.barriers > final.barriers) return "a collective";
  if (own.captured_messages || final.captured_messages) return NULL;
  if (exceeds(own.received, final.sent)) return "a recv";
  bool unreceived = final.from_anyone
                        ? count_of(own.sent) > count_of(final.received) + final.from_anyone
                        : exceeds(own.sent, final.received);
  return unreceived ? "a send" : NULL;
}

static bool outnumbers_all_senders(const tccl_side *side) {
  const tccl_group *group = side->group;
  const tccl_ledger *ledger = &side->ledger;
  uint64_t receives = ledger->from_anyone;
  if (!receives || group->closing != tccl_peers_of(group)) return false;
  for (unsigned rank = 0; rank < group->ranks; rank++) {
    receives += count_of(ledger->messages[false][rank]);
  }
  uint64_t sends = count_of(ledger->messages[true][group->rank]);
  TCCL_FOR_RANKS(peer, group->closing) sends += count_of(ledger->final[peer].sent);
  return receives > sends;
}

void tccl_fail_if_unmet(tccl_group *group) {
  /* The engines themselves end a wait for a rank that is gone. */
  TCCL_FOR_RANKS(peer, group->closing & ~group->gone) {
    for (unsigned s = 0; s < TCCL_SIDE_COUNT && !group->failure.failed; s++) {
      const tccl_side *side = &group->sides[s];
      const char *unmet = unmet_part(account_with(side, peer), side->ledger.final[peer]);
      if (!unmet && outnumbers_all_senders(side)) unmet = "a recv from any rank";
      if (!unmet) continue;
      tccl_text cause = {""};
      tccl_append(&cause, "rank %u is destroying the group, and will never meet %s of rank %u",
                  peer, unmet, group->rank);
      tccl_fail_everywhere(group, cause.chars);
    }
  }
}

tccl_traffic tccl_posted_traffic(const tccl_side *side) {
  tccl_traffic traffic = {.unknown = side->ledger.captured_messages};
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++) {
    traffic.amounts[c % 2][c / 2] = count_of(side->ledger.messages[c % 2][c / 2]);
  }
  return traffic;
}

tccl_status tccl_require_balance(tccl_group *group, const char *step_name, tccl_traffic own) {
  tccl_traffic all[TCCL_MAX_RANKS];
  all[group->rank] = own;
  TCCL_TRY(tccl_exchange_records(&(tccl_step){group, step_name, sizeof own, all}, TCCL_OK));
  for (unsigned pair = 0; pair < group->ranks * group->ranks; pair++) {
    unsigned from = pair / group->ranks;
    unsigned to = pair % group->ranks;
    uint64_t sent = all[from].amounts[true][to];
    uint64_t received = all[to].amounts[false][from];
    if (sent == received || all[from].unknown || all[to].unknown) continue;
    return tccl_error(TCCL_BAD_ARGUMENT,
                      "%s cannot be suspended: a message from rank %u to rank %u has not been %s",
                      group->name, from, to, sent > received ? "received" : "sent");
  }
  return TCCL_OK;
}
