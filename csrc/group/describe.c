#include "group/describe.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "group/pair_test.h"

void tccl_describe_signature(const tccl_signature *signature, tccl_text *text) {
  const tccl_collective_traits *traits = tccl_collective_of(signature->collective);
  const char *dtype = tccl_dtype_of(signature->dtype)->name;
  tccl_append(text, "%s", tccl_collective_name(signature->collective));
  if (signature->collective == TCCL_BARRIER) return;
  if (signature->paced && !tccl_has_root(signature->collective)) {
    tccl_append(text, " of %" PRIu64 " %s in paced windows (checksum %08x)", signature->count,
                dtype, signature->blocks_hash);
  } else if (!signature->blocks_hash) {
    tccl_append(text, " of %" PRIu64 " %s", signature->count, dtype);
  } else if (signature->collective == TCCL_ALL_TO_ALL) {
    tccl_append(text, " of %s with split sizes", dtype);
  } else {
    tccl_append(text, " of %" PRIu64 " %s in uneven blocks (checksum %08x)", signature->count,
                dtype, signature->blocks_hash);
  }
  if (traits->reduces) tccl_append(text, " (%s)", tccl_op_name(signature->op));
  if (tccl_has_root(signature->collective)) tccl_append(text, " with root %u", signature->root);
}

static void describe_place(uint32_t place, tccl_text *text) {
  if (place & TCCL_CAPTURED) {
    tccl_append(text, " as call %u of a graph", place & ~TCCL_CAPTURED);
  } else {
    tccl_append(text, " as eager call %u", place);
  }
}

static void describe_record(const tccl_record *record, tccl_text *text) {
  const tccl_message *message = &record->message;
  if (!record->is_message) {
    tccl_describe_signature(&record->signature, text);
    if (record->signature.place & TCCL_CAPTURED) tccl_append(text, ", captured");
  } else if (message->send) {
    tccl_append(text, "send of %" PRIu64 " bytes to rank %d", message->bytes, message->peer);
  } else if (message->peer == TCCL_ANY_PEER) {
    tccl_append(text, "recv of %" PRIu64 " bytes from any rank", message->bytes);
  } else {
    tccl_append(text, "recv of %" PRIu64 " bytes from rank %d", message->bytes, message->peer);
  }
  if (record->device != TCCL_HOST) tccl_append(text, " on cuda:%d", record->device);
}

void tccl_remember(tccl_group *group, tccl_record record) {
  tccl_history *history = &group->history;
  pthread_mutex_lock(&history->lock);
  history->records[history->count++ % TCCL_HISTORY_LENGTH] = record;
  pthread_mutex_unlock(&history->lock);
}

void tccl_group_history(tccl_group *group, void *context,
                        void (*visit)(void *context, const char *description)) {
  tccl_record records[TCCL_HISTORY_LENGTH];
  if (tccl_is_inherited(group)) return;
  pthread_mutex_lock(&group->history.lock);
  uint64_t count = group->history.count;
  memcpy(records, group->history.records, sizeof records);
  pthread_mutex_unlock(&group->history.lock);
  for (uint64_t r = count - tccl_min(count, TCCL_HISTORY_LENGTH); r < count; r++) {
    tccl_text text = {""};
    describe_record(&records[r % TCCL_HISTORY_LENGTH], &text);
    visit(context, text.chars);
  }
}

/* False unless the mailbox holds all of the rank's signature for that epoch. */
static bool signature_at(const tccl_mailbox *mailbox, unsigned rank, uint64_t epoch,
                         tccl_signature *signature) {
  uint32_t data[sizeof *signature / sizeof(uint32_t)];
  for (size_t w = 0; w < sizeof data / sizeof *data; w++) {
    uint64_t word = mailbox->announcements[tccl_parity(epoch)][rank][w];
    if (tccl_tag_of(word) != tccl_tag(epoch)) return false;
    data[w] = (uint32_t)word;
  }
  memcpy(signature, data, sizeof data);
  return true;
}

/* The ranks that made one and the same call. */
typedef struct camp {
  tccl_signature signature;
  uint32_t ranks;
} camp;

/* Smallest camp first: its ranks are the likeliest to be wrong. */
static unsigned find_camps(const tccl_side *side, camp *camps) {
  unsigned count = 0;
  for (unsigned rank = 0; rank < side->group->ranks; rank++) {
    tccl_signature signature;
    if (!signature_at(side->mailbox, rank, side->mailbox->epoch, &signature)) continue;
    unsigned c = 0;
    while (c < count && memcmp(&camps[c].signature, &signature, sizeof signature) != 0) c++;
    if (c == count) camps[count++] = (camp){signature, 0};
    camps[c].ranks |= tccl_rank_bit(rank);
  }
  for (unsigned c = 1; c < count; c++) {
    camp moved = camps[c];
    unsigned at = c;
    for (; at && __builtin_popcount(camps[at - 1].ranks) > __builtin_popcount(moved.ranks); at--) {
      camps[at] = camps[at - 1];
    }
    camps[at] = moved;
  }
  return count;
}

static void describe_mismatch(const tccl_side *side, tccl_text *text) {
  camp camps[TCCL_MAX_RANKS];
  unsigned count = find_camps(side, camps);
  bool places_differ = false;
  for (unsigned c = 1; c < count; c++) {
    places_differ |= camps[c].signature.place != camps[0].signature.place;
  }
  if (count < 2) tccl_append(text, "the ranks made different calls; ");
  for (unsigned c = 0; c < count; c++) {
    if (c) tccl_append(text, ", ");
    tccl_append_ranks(text, camps[c].ranks);
    tccl_append(text, __builtin_popcount(camps[c].ranks) > 1 ? " have " : " has ");
    tccl_describe_signature(&camps[c].signature, text);
    if (places_differ) describe_place(camps[c].signature.place, text);
  }
}

static void describe_missing_rank(const tccl_side *side, unsigned rank, tccl_text *text) {
  uint64_t epoch = side->mailbox->epoch;
  uint64_t start = tccl_first_epoch(side->group);
  tccl_signature signature;
  tccl_append(text, "rank %u", rank);
  if (epoch <= start) return;
  if (signature_at(side->mailbox, rank, epoch, &signature)) {
    tccl_append(text, " (it began this call, late or without ending it)");
  } else if (epoch - 1 > start && signature_at(side->mailbox, rank, epoch - 1, &signature)) {
    tccl_append(text, " (its last call: call %" PRIu64 ", ", epoch - 1 - start);
    tccl_describe_signature(&signature, text);
    tccl_append(text, ")");
  } else {
    tccl_append(text, " (it has made no call)");
  }
}

void tccl_describe_gone(uint32_t ranks, tccl_text *text) {
  tccl_append_ranks(text, ranks);
  tccl_append(text, " %s gone (killed, exited, or destroyed the group)",
              __builtin_popcount(ranks) > 1 ? "are" : "is");
}

void tccl_describe_timeout(uint64_t timeout_ns, tccl_text *text) {
  tccl_append(text, "timed out after %g s waiting for ", (double)timeout_ns / TCCL_SECOND_NS);
}

static void describe_cause(const tccl_side *side, uint64_t verdict, tccl_text *text) {
  uint32_t culprits = tccl_culprits_of(verdict);
  unsigned rank = tccl_origin_of(verdict);
  switch (tccl_cause_of(verdict)) {
    case TCCL_MISMATCH:
      describe_mismatch(side, text);
      break;
    case TCCL_WRONG_SIZE:
      tccl_append(text, "rank %u sends ", tccl_lowest_rank(culprits));
      if (rank != side->group->rank) {
        tccl_append(text, "rank %u another size than that rank expects", rank);
        break;
      }
      tccl_append(text, "%" PRIu64 " bytes to rank %u, which expects %" PRIu64,
                  side->mailbox->sent_bytes[tccl_lowest_rank(culprits)], rank,
                  side->mailbox->expected_bytes[tccl_lowest_rank(culprits)]);
      break;
    case TCCL_TIMEOUT:
      tccl_describe_timeout(side->group->timeout_ns, text);
      TCCL_FOR_RANKS(missing, culprits) {
        if (missing != tccl_lowest_rank(culprits)) tccl_append(text, ", ");
        describe_missing_rank(side, missing, text);
      }
      break;
    case TCCL_GONE:
      tccl_describe_gone(culprits, text);
      break;
    case TCCL_OVERLAP:
      tccl_append(text, "rank %u ran two calls of the group at once", rank);
      break;
    case TCCL_SUSPENDED:
      tccl_append(text, "rank %u replayed a graph while the group was suspended", rank);
      break;
    default:
      tccl_append(text, "rank %u failed or aborted the group", rank);
  }
}

void tccl_describe_verdict(const tccl_side *side, uint64_t verdict, tccl_text *text) {
  uint64_t epoch = side->mailbox->epoch;
  uint64_t start = tccl_first_epoch(side->group);
  if (epoch > start) {
    tccl_append(text, "call %" PRIu64 ": ", epoch - start);
  } else if (epoch) {
    tccl_append(text, "set-up: ");
  }
  describe_cause(side, verdict, text);
}
