#include "memory/sharing.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "bootstrap/sockets.h"
#include "memory/imports.h"
#include "memory/mapper.h"
#include "memory/registry.h"
#include "memory/room.h"
#include "memory/segments.h"

/* A sharer's record of one slot. Each word is a generation. */
typedef struct offer {
  _Atomic uint32_t wanted, refused, captured;
  uint32_t begun; /* the mapping thread's */
} offer;

struct tccl_sharer {
  const tccl_memory *memory;
  const tccl_bootstrap *bootstrap;
  tccl_segment_table *table;
  offer offers[TCCL_MAX_SEGMENTS];
  /* One part is out at a time, which bounds the descriptors in flight. */
  tccl_control_message part;
  uint32_t awaited;
  uint32_t refused_owners; /* since the last trim */
  bool retries;            /* the refused offers, once no part is out */
  LIST_ENTRY(tccl_sharer) link;
};

/* Held while a grant is written, so that a retirement cannot be overtaken. No launch takes it. */
static pthread_mutex_t grant_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, tccl_sharer) sharers;

tccl_status tccl_sharing_start(const tccl_memory *memory, tccl_segment_table *table,
                               tccl_sharer **sharer) {
  tccl_sharer *made = *sharer = calloc(1, sizeof *made);
  if (!made) return tccl_system_error("allocating the table of offers");
  made->memory = memory;
  made->bootstrap = memory->bootstrap;
  made->table = table;
  pthread_mutex_lock(&grant_lock);
  LIST_INSERT_HEAD(&sharers, made, link);
  pthread_mutex_unlock(&grant_lock);
  return TCCL_OK;
}

void tccl_sharing_stop(tccl_sharer *sharer) {
  if (!sharer) return;
  pthread_mutex_lock(&grant_lock);
  LIST_REMOVE(sharer, link);
  pthread_mutex_unlock(&grant_lock);
  for (unsigned rank = 0; rank < sharer->bootstrap->ranks; rank++) {
    tccl_mapper_post(sharer->bootstrap->processes[rank],
                     &(tccl_control_message){.kind = TCCL_CONTROL_PARTING}, -1);
  }
  tccl_mapper_settle();
  free(sharer);
}

bool tccl_shares_with(uint64_t process) {
  bool shares = false;
  pthread_mutex_lock(&grant_lock);
  const tccl_sharer *sharer = NULL;
  LIST_FOREACH(sharer, &sharers, link) shares |= tccl_ranks_in(sharer->bootstrap, process) != 0;
  pthread_mutex_unlock(&grant_lock);
  return shares;
}

void tccl_sharers_disown(void) {
  pthread_mutex_init(&grant_lock, NULL);
  LIST_INIT(&sharers);
}

static void warn_of_limit(const tccl_sharer *sharer) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (atomic_flag_test_and_set(&warned)) return;
  const tccl_memory *memory = sharer->memory;
  uint64_t given = memory->share_limit_bytes;
  uint64_t bytes = given ? given : tccl_room_limit(memory->driver, memory->device);
  tccl_log("tccl: this process shares at most %d segments, and %" PRIu64
           " MiB of cudaMalloc memory, %s. Calls on further memory are staged, which is slower. "
           "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True needs no such limit.",
           TCCL_MAX_SEGMENTS - TCCL_FIRST_SEGMENT_SLOT, bytes >> 20,
           given ? "by share_limit_mib" : "as its GPU has no more room to spare");
}

static tccl_reason locate_buffer(tccl_sharer *sharer, const tccl_launch *launch, tccl_range buffer,
                                 tccl_location *location) {
  const tccl_bootstrap *bootstrap = sharer->bootstrap;
  *location = (tccl_location){.slot = TCCL_UNSHARED_SLOT};
  if (!sharer->memory->shares) return TCCL_BECAUSE_OPTION;
  if (!bootstrap->one_process && !sharer->memory->driver->crosses_processes)
    return TCCL_BECAUSE_UNREGISTERED;

  bool captured = launch->signature.place & TCCL_CAPTURED;
  tccl_segment_request request = {
      sharer->memory->driver,           sharer->memory->device, buffer, launch->id, captured,
      sharer->memory->share_limit_bytes};
  tccl_segment segment = {0};
  tccl_reason reason = TCCL_BECAUSE_UNREGISTERED;
  bool offers =
      bootstrap->ranks > 1 && !bootstrap->local; /* a process cannot open its own handles */
  if (offers && buffer.begin < buffer.end) reason = tccl_segment_for(&request, &segment);
  if (reason == TCCL_BECAUSE_LIMIT) warn_of_limit(sharer);
  if (reason == TCCL_BECAUSE_UNREGISTERED &&
      (bootstrap->one_process || buffer.begin == buffer.end)) {
    *location = (tccl_location){TCCL_PLAIN_SLOT, 0, buffer.begin};
    return TCCL_BECAUSE_MAPPING;
  }
  if (reason != TCCL_BECAUSE_MAPPING) return reason;

  offer *record = &sharer->offers[segment.slot];
  if (captured) record->captured = segment.generation;
  if (atomic_exchange(&record->wanted, segment.generation) != segment.generation) {
    tccl_control_message wake = {.kind = TCCL_CONTROL_SHARE,
                                 .engine = sharer->memory->engine,
                                 .to_rank = bootstrap->rank,
                                 .key = bootstrap->key};
    tccl_mapper_post((tccl_peer_process){0}, &wake, -1);
  }
  *location = (tccl_location){segment.slot, segment.generation, buffer.begin - segment.range.begin};
  return record->refused == segment.generation ? TCCL_BECAUSE_REFUSED : TCCL_BECAUSE_MAPPING;
}

void tccl_locate(tccl_sharer *sharer, const uint64_t bytes[2], tccl_launch *launch) {
  launch->staging_reason = TCCL_BECAUSE_MAPPING;
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    tccl_range buffer = tccl_range_at(launch->buffers[b], bytes[b]);
    tccl_reason reason = locate_buffer(sharer, launch, buffer, &launch->locations[b]);
    if (reason != TCCL_BECAUSE_MAPPING) launch->staging_reason = (uint8_t)reason;
  }
}

/* One of the several ranges that make up a buffer of the launch. */
static void locate_range(tccl_sharer *sharer, tccl_launch *launch, tccl_buffer buffer,
                         tccl_range range, tccl_location *location) {
  tccl_reason reason = locate_buffer(sharer, launch, range, location);
  if (reason != TCCL_BECAUSE_MAPPING) launch->staging_reason = (uint8_t)reason;
  if (location->slot == TCCL_UNSHARED_SLOT) launch->locations[buffer] = *location;
}

void tccl_locate_blocks(tccl_sharer *sharer, tccl_buffer buffer, const uint64_t *offsets,
                        const uint64_t *bytes, tccl_launch *launch) {
  launch->listed = 1U << buffer;
  TCCL_FOR_RANKS(peer, tccl_peers_of(sharer->bootstrap)) {
    tccl_range block = tccl_range_at(launch->buffers[buffer] + offsets[peer], bytes[peer]);
    locate_range(sharer, launch, buffer, block, &launch->block_locations[peer]);
  }
}

void tccl_locate_parts(tccl_sharer *sharer, tccl_parts *parts, tccl_launch *launch) {
  launch->staging_reason = TCCL_BECAUSE_MAPPING;
  for (unsigned p = 0; p < parts->count; p++) {
    for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
      tccl_range buffer = tccl_range_at(parts->buffers[p][b], tccl_part_bytes(launch, parts, p, b));
      locate_range(sharer, launch, b, buffer, &parts->locations[p][b]);
    }
  }
}

typedef struct handle_key {
  char chars[64];
} handle_key;

/* A key is reused for the next piece, or the slot's next segment, only once its readers are done.
 */
static handle_key key_of(const tccl_bootstrap *bootstrap, const tccl_control_message *part,
                         unsigned owner) {
  handle_key key;
  (void)snprintf(key.chars, sizeof key.chars, "segment/%" PRIx64 "/%u/%u/%u", bootstrap->key,
                 part->engine, owner, part->slot);
  return key;
}

static tccl_status export_part(const tccl_sharer *sharer, const tccl_segment *segment,
                               tccl_control_message *part, int *descriptor) {
  tccl_exported exported;
  TCCL_TRY(tccl_segment_export(part->slot, part->generation, part->offset, &exported));
  part->memory_kind = segment->kind;
  part->bytes = exported.bytes;
  part->total_bytes = segment->range.end - segment->range.begin;
  part->has_handle = exported.shareable.has_handle;
  *descriptor = exported.shareable.descriptor;
  if (!part->has_handle) return TCCL_OK;
  const tccl_store *store = &sharer->bootstrap->store;
  handle_key key = key_of(sharer->bootstrap, part, sharer->bootstrap->rank);
  tccl_handle handle = exported.shareable.handle;
  size_t bytes = 0;
  /* A store may only queue a write. Reading it back puts it ahead of the peers' reads. */
  bool stored = store->set(store->context, key.chars, &handle, sizeof handle) &&
                store->get(store->context, key.chars, &handle, sizeof handle, &bytes);
  return stored ? TCCL_OK : tccl_error(TCCL_FAILED, "the store is broken");
}

static void refuse(tccl_sharer *sharer) {
  sharer->offers[sharer->part.slot].refused = sharer->part.generation;
}

static void warn_of_refusal(const tccl_sharer *sharer, unsigned owner) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (atomic_flag_test_and_set(&warned)) return;
  tccl_log("%s: calls on some memory of rank %u stay staged for now: %s", sharer->bootstrap->name,
           owner, tccl_last_error());
}

static void send_part(tccl_sharer *sharer) {
  const tccl_bootstrap *bootstrap = sharer->bootstrap;
  uint64_t holders = 0;
  TCCL_FOR_RANKS(rank, tccl_peers_of(bootstrap))
    holders |= 1ULL << bootstrap->processes[rank].index;
  tccl_segment segment;
  if (bootstrap->gone) return;
  if (!tccl_segment_hold(sharer->part.slot, sharer->part.generation, holders, &segment)) return;
  int descriptor = -1;
  if (export_part(sharer, &segment, &sharer->part, &descriptor)) {
    refuse(sharer);
    if (tccl_segment_hold(segment.slot, segment.generation, 0, &segment)) {
      warn_of_refusal(sharer, bootstrap->rank); /* and not of memory that has just been freed */
    }
    return;
  }
  sharer->awaited = tccl_peers_of(bootstrap);
  tccl_tell(bootstrap, sharer->awaited, &sharer->part, descriptor);
  tccl_close(&descriptor);
}

static tccl_status write_grant(const tccl_sharer *sharer, uint32_t slot, uint64_t generation) {
  return sharer->memory->driver->write(sharer->memory->device, &sharer->table->granted[slot],
                                       &generation, sizeof generation);
}

static void grant(tccl_sharer *sharer) {
  tccl_segment segment;
  pthread_mutex_lock(&grant_lock);
  if (tccl_segment_hold(sharer->part.slot, sharer->part.generation, 0, &segment)) {
    write_grant(sharer, segment.slot, segment.generation);
  }
  pthread_mutex_unlock(&grant_lock);
}

tccl_status tccl_void_grants(uint32_t slot, uint32_t generation, bool eager) {
  tccl_status status = TCCL_OK;
  pthread_mutex_lock(&grant_lock);
  const tccl_sharer *sharer = NULL;
  LIST_FOREACH(sharer, &sharers, link) {
    const offer *record = &sharer->offers[slot];
    if ((eager ? record->wanted : record->captured) != generation) continue;
    if (write_grant(sharer, slot, 0)) status = TCCL_FAILED;
  }
  pthread_mutex_unlock(&grant_lock);
  return status;
}

static void take_answer(tccl_sharer *sharer, const tccl_control_message *answer) {
  tccl_control_message *part = &sharer->part;
  if (answer->kind == TCCL_CONTROL_REFUSED) refuse(sharer);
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
    tccl_control_message retry = {.kind = TCCL_CONTROL_RETRY, .engine = sharer->memory->engine};
    tccl_tell(sharer->bootstrap, sharer->refused_owners, &retry, -1);
    sharer->refused_owners = 0;
  }
  pthread_mutex_unlock(&grant_lock);
}

static void advance_offers(tccl_sharer *sharer, const tccl_control_message *message) {
  if (message->kind == TCCL_CONTROL_RETRY) {
    sharer->retries = true;
  } else if (message->kind != TCCL_CONTROL_SHARE) {
    take_answer(sharer, message);
  }
  if (sharer->retries && !sharer->awaited) forget_refusals(sharer);
  for (uint32_t slot = 0; !sharer->awaited && slot < TCCL_MAX_SEGMENTS; slot++) {
    offer *record = &sharer->offers[slot];
    uint32_t wanted = record->wanted;
    if (record->begun == wanted) continue;
    record->begun = wanted;
    sharer->part = (tccl_control_message){.kind = TCCL_CONTROL_OFFER,
                                          .engine = sharer->memory->engine,
                                          .slot = slot,
                                          .generation = wanted};
    send_part(sharer);
  }
}

static tccl_status map_offer(const tccl_sharer *sharer, const tccl_control_message *offered,
                             int descriptor) {
  const tccl_store *store = &sharer->bootstrap->store;
  unsigned owner = offered->from_rank;
  tccl_import_part part = {
      .key = {sharer->bootstrap->processes[owner].id, offered->slot, offered->generation},
      .driver = sharer->memory->driver,
      .device = sharer->memory->device,
      .kind = offered->memory_kind,
      .offset = offered->offset,
      .bytes = offered->bytes,
      .total_bytes = offered->total_bytes,
      .shareable = {offered->has_handle, .descriptor = descriptor}};
  tccl_handle *handle = &part.shareable.handle;
  size_t bytes = 0;
  if (offered->has_handle &&
      !(store->get(store->context, key_of(sharer->bootstrap, offered, owner).chars, handle,
                   sizeof *handle, &bytes) &&
        bytes == sizeof *handle)) {
    return tccl_error(TCCL_FAILED, "the store has no handle");
  }
  char *base = NULL;
  TCCL_TRY(tccl_import(&part, &base));
  if (part.offset + part.bytes < part.total_bytes) return TCCL_OK;
  uint64_t address = (uintptr_t)base;
  return sharer->memory->driver->write(sharer->memory->device,
                                       &sharer->table->bases[owner][offered->slot], &address,
                                       sizeof address);
}

static void take_offer(tccl_sharer *sharer, const tccl_control_message *offered, int descriptor) {
  tccl_control_message answer = {.kind = TCCL_CONTROL_MAPPED, .engine = offered->engine};
  if (map_offer(sharer, offered, descriptor)) {
    answer.kind = TCCL_CONTROL_REFUSED;
    sharer->refused_owners |= tccl_rank_bit(offered->from_rank);
    warn_of_refusal(sharer, offered->from_rank);
  }
  tccl_tell(sharer->bootstrap, tccl_rank_bit(offered->from_rank), &answer, -1);
}

/* A sharer that is found lives until this message is done, since stopping it waits for that. */
void tccl_handle_offer_message(const tccl_control_message *message, int descriptor) {
  pthread_mutex_lock(&grant_lock);
  tccl_sharer *sharer = NULL;
  LIST_FOREACH(sharer, &sharers, link) {
    if (sharer->bootstrap->key == message->key && sharer->bootstrap->rank == message->to_rank &&
        sharer->memory->engine == message->engine) {
      break;
    }
  }
  pthread_mutex_unlock(&grant_lock);
  if (!sharer) return;
  if (message->kind == TCCL_CONTROL_OFFER) {
    take_offer(sharer, message, descriptor);
  } else {
    advance_offers(sharer, message);
  }
}
