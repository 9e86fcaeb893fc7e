#include "group/sharing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "group/mapper.h"
#include "group/sockets.h"
#include "memory/imports.h"
#include "memory/registry.h"
#include "memory/segments.h"

enum { DEFAULT_SHARE_OF_MEMORY = 16 };

/* A side's record of one slot. Each word is a generation. */
typedef struct offer {
  _Atomic uint32_t wanted, refused, captured;
  uint32_t begun; /* the mapping thread's */
} offer;

typedef struct tccl_sharer {
  tccl_side *side;
  uint64_t limit_bytes;
  offer offers[TCCL_MAX_SEGMENTS];
  /* One part is out at a time, which bounds the descriptors in flight. */
  tccl_note part;
  uint32_t awaited;
  uint32_t refused_owners; /* since the last trim */
  bool retries;            /* the refused offers, once no part is out */
  LIST_ENTRY(tccl_sharer) link;
} tccl_sharer;

/* Held while a grant is written, so that a retirement cannot be overtaken. No launch takes it. */
static pthread_mutex_t grant_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, tccl_sharer) sharers;

tccl_status tccl_sharing_start(tccl_side *side, uint64_t memory_bytes) {
  tccl_sharer *sharer = calloc(1, sizeof *sharer);
  if (!sharer) return tccl_system_error("allocating the table of offers");
  uint64_t limit_mib = (uint64_t)side->group->options.share_limit_mib;
  sharer->side = side;
  sharer->limit_bytes = limit_mib ? limit_mib << 20 : memory_bytes / DEFAULT_SHARE_OF_MEMORY;
  pthread_mutex_lock(&grant_lock);
  LIST_INSERT_HEAD(&sharers, sharer, link);
  side->sharer = sharer;
  pthread_mutex_unlock(&grant_lock);
  return TCCL_OK;
}

void tccl_sharing_stop(tccl_side *side) {
  if (!side->sharer) return;
  pthread_mutex_lock(&grant_lock);
  LIST_REMOVE(side->sharer, link);
  pthread_mutex_unlock(&grant_lock);
  free(side->sharer);
  side->sharer = NULL;
}

static void warn_of_limit(const tccl_sharer *sharer) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (atomic_flag_test_and_set(&warned)) return;
  tccl_log(
      "tccl: this process shares %" PRIu64
      " MiB of cudaMalloc memory, and %d segments, at "
      "most. Calls on further memory are staged, which is slower. Raise TCCL_SHARE_LIMIT_MIB "
      "(share_limit_mib), or use PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which needs "
      "no such limit.",
      sharer->limit_bytes >> 20, TCCL_MAX_SEGMENTS - TCCL_FIRST_SEGMENT_SLOT);
}

static tccl_reason locate_buffer(tccl_side *side, const tccl_launch *launch, tccl_range buffer,
                                 tccl_location *location) {
  const tccl_group *group = side->group;
  tccl_sharer *sharer = side->sharer;
  *location = (tccl_location){.slot = TCCL_UNSHARED_SLOT};
  if (group->options.path == TCCL_ROUTE_STAGED) return TCCL_BECAUSE_OPTION;
  if (!group->one_process && !side->driver->crosses_processes) return TCCL_BECAUSE_UNREGISTERED;

  bool captured = launch->signature.place & TCCL_CAPTURED;
  tccl_segment_request request = {side->driver, side->device, buffer,
                                  launch->id,   captured,     sharer->limit_bytes};
  tccl_segment segment = {0};
  tccl_reason reason = TCCL_BECAUSE_UNREGISTERED;
  bool offers = group->ranks > 1 && !group->local; /* a process cannot open its own handles */
  if (offers && buffer.begin < buffer.end) reason = tccl_segment_for(&request, &segment);
  if (reason == TCCL_BECAUSE_LIMIT) warn_of_limit(sharer);
  if (reason == TCCL_BECAUSE_UNREGISTERED && (group->one_process || buffer.begin == buffer.end)) {
    *location = (tccl_location){TCCL_PLAIN_SLOT, 0, buffer.begin};
    return TCCL_BECAUSE_MAPPING;
  }
  if (reason != TCCL_BECAUSE_MAPPING) return reason;

  offer *record = &sharer->offers[segment.slot];
  if (captured) record->captured = segment.generation;
  if (atomic_exchange(&record->wanted, segment.generation) != segment.generation) {
    tccl_note wake = {.kind = TCCL_NOTE_SHARE,
                      .side = tccl_side_index(side),
                      .to_rank = group->rank,
                      .group = group->key};
    tccl_mapper_post((tccl_link){0}, &wake, -1);
  }
  *location = (tccl_location){segment.slot, segment.generation, buffer.begin - segment.range.begin};
  return record->refused == segment.generation ? TCCL_BECAUSE_REFUSED : TCCL_BECAUSE_MAPPING;
}

void tccl_locate(tccl_side *side, const uint64_t bytes[2], tccl_launch *launch) {
  launch->staging_reason = TCCL_BECAUSE_MAPPING;
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    tccl_range buffer = tccl_range_at(launch->buffers[b], bytes[b]);
    tccl_reason reason = locate_buffer(side, launch, buffer, &launch->locations[b]);
    if (reason != TCCL_BECAUSE_MAPPING) launch->staging_reason = (uint8_t)reason;
  }
}

typedef struct handle_key {
  char chars[64];
} handle_key;

/* The slot is not reused until the reader has let go of it, so neither is the key. */
static handle_key key_of(const tccl_group *group, const tccl_note *part, unsigned owner) {
  handle_key key;
  (void)snprintf(key.chars, sizeof key.chars, "segment/%" PRIx64 "/%u/%u/%u", group->key,
                 part->side, owner, part->slot);
  return key;
}

static tccl_status export_part(const tccl_side *side, const tccl_segment *segment, tccl_note *part,
                               int *descriptor) {
  tccl_exported exported;
  TCCL_TRY(tccl_segment_export(part->slot, part->generation, part->offset, &exported));
  part->memory_kind = segment->kind;
  part->bytes = exported.bytes;
  part->total_bytes = segment->range.end - segment->range.begin;
  *descriptor = exported.descriptor;
  if (segment->kind == TCCL_MEMORY_MAPPING) return TCCL_OK;
  const tccl_store *store = &side->group->config.store;
  handle_key key = key_of(side->group, part, side->group->rank);
  tccl_handle handle = exported.handle;
  size_t bytes = 0;
  /* A store may only queue a write. Reading it back puts it ahead of the peers' reads. */
  bool stored = store->set(store->context, key.chars, &handle, sizeof handle) &&
                store->get(store->context, key.chars, &handle, sizeof handle, &bytes);
  return stored ? TCCL_OK : tccl_error(TCCL_FAILED, "the store is broken");
}

static void refuse(tccl_sharer *sharer) {
  sharer->offers[sharer->part.slot].refused = sharer->part.generation;
}

static void send_part(tccl_sharer *sharer) {
  const tccl_group *group = sharer->side->group;
  uint64_t holders = 0;
  TCCL_FOR_RANKS(rank, tccl_peers_of(group)) holders |= 1ULL << group->links[rank].index;
  tccl_segment segment;
  if (group->gone) return;
  if (!tccl_segment_hold(sharer->part.slot, sharer->part.generation, holders, &segment)) return;
  int descriptor = -1;
  if (export_part(sharer->side, &segment, &sharer->part, &descriptor)) {
    refuse(sharer);
    return;
  }
  sharer->awaited = tccl_peers_of(group);
  tccl_tell(group, sharer->awaited, &sharer->part, descriptor);
  tccl_close(&descriptor);
}

static void write_grant(const tccl_side *side, uint32_t slot, uint64_t generation) {
  side->driver->write(side->device, &side->site.segments->granted[slot], &generation,
                      sizeof generation);
}

static void grant(tccl_sharer *sharer) {
  tccl_segment segment;
  pthread_mutex_lock(&grant_lock);
  if (tccl_segment_hold(sharer->part.slot, sharer->part.generation, 0, &segment)) {
    write_grant(sharer->side, segment.slot, segment.generation);
  }
  pthread_mutex_unlock(&grant_lock);
}

void tccl_void_grants(uint32_t slot, uint32_t generation) {
  pthread_mutex_lock(&grant_lock);
  const tccl_sharer *sharer = NULL;
  LIST_FOREACH(sharer, &sharers, link) {
    if (sharer->offers[slot].captured == generation) write_grant(sharer->side, slot, 0);
  }
  pthread_mutex_unlock(&grant_lock);
}

static void take_answer(tccl_sharer *sharer, const tccl_note *answer) {
  tccl_note *part = &sharer->part;
  if (answer->kind == TCCL_NOTE_REFUSED) refuse(sharer);
  sharer->awaited &= ~tccl_rank_bit(answer->from_rank);
  if (sharer->awaited || sharer->offers[part->slot].refused == part->generation) return;
  part->offset += part->bytes;
  if (part->offset < part->total_bytes) {
    send_part(sharer);
  } else {
    grant(sharer);
  }
}

static void forget_refusals(tccl_sharer *sharer) {
  for (uint32_t slot = 0; slot < TCCL_MAX_SEGMENTS; slot++) {
    offer *record = &sharer->offers[slot];
    if (record->refused == record->begun) record->refused = record->begun = 0;
  }
  sharer->retries = false;
}

void tccl_invite_retries(void) {
  pthread_mutex_lock(&grant_lock);
  tccl_sharer *sharer = NULL;
  LIST_FOREACH(sharer, &sharers, link) {
    tccl_note retry = {.kind = TCCL_NOTE_RETRY, .side = tccl_side_index(sharer->side)};
    tccl_tell(sharer->side->group, sharer->refused_owners, &retry, -1);
    sharer->refused_owners = 0;
  }
  pthread_mutex_unlock(&grant_lock);
}

void tccl_advance_offers(tccl_side *side, const tccl_note *note) {
  tccl_sharer *sharer = side->sharer;
  if (note->kind == TCCL_NOTE_RETRY) {
    sharer->retries = true;
  } else if (note->kind != TCCL_NOTE_SHARE) {
    take_answer(sharer, note);
  }
  if (sharer->retries && !sharer->awaited) forget_refusals(sharer);
  for (uint32_t slot = 0; !sharer->awaited && slot < TCCL_MAX_SEGMENTS; slot++) {
    offer *record = &sharer->offers[slot];
    uint32_t wanted = record->wanted;
    if (record->begun == wanted) continue;
    record->begun = wanted;
    sharer->part = (tccl_note){
        .kind = TCCL_NOTE_OFFER, .side = tccl_side_index(side), .slot = slot, .generation = wanted};
    send_part(sharer);
  }
}

static tccl_status map_offer(const tccl_side *side, const tccl_note *offered, int descriptor) {
  const tccl_store *store = &side->group->config.store;
  unsigned owner = offered->from_rank;
  tccl_import_part part = {
      .key = {side->group->links[owner].process, offered->slot, offered->generation},
      .driver = side->driver,
      .device = side->device,
      .kind = offered->memory_kind,
      .offset = offered->offset,
      .bytes = offered->bytes,
      .total_bytes = offered->total_bytes,
      .descriptor = descriptor};
  size_t bytes = 0;
  if (part.kind == TCCL_MEMORY_ALLOCATION &&
      !(store->get(store->context, key_of(side->group, offered, owner).chars, &part.handle,
                   sizeof part.handle, &bytes) &&
        bytes == sizeof part.handle)) {
    return tccl_error(TCCL_FAILED, "the store has no handle");
  }
  char *base = NULL;
  TCCL_TRY(tccl_import(&part, &base));
  if (part.offset + part.bytes < part.total_bytes) return TCCL_OK;
  uint64_t address = (uintptr_t)base;
  return side->driver->write(side->device, &side->site.segments->bases[owner][offered->slot],
                             &address, sizeof address);
}

void tccl_take_offer(tccl_side *side, const tccl_note *offered, int descriptor) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  tccl_note answer = {.kind = TCCL_NOTE_MAPPED, .side = offered->side};
  if (map_offer(side, offered, descriptor)) {
    answer.kind = TCCL_NOTE_REFUSED;
    side->sharer->refused_owners |= tccl_rank_bit(offered->from_rank);
    if (!atomic_flag_test_and_set(&warned)) {
      tccl_log("%s: calls on some memory of rank %u stay staged for now: %s", side->group->name,
               offered->from_rank, tccl_last_error());
    }
  }
  tccl_tell(side->group, tccl_rank_bit(offered->from_rank), &answer, -1);
}
