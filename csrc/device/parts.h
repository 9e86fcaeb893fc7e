/* How the ranks of a coalesced call learn where each other's parts are. Once they agree on the
 * call, CTA 0 writes a table of places into every rank's LL buffer, and then a packet before it. */
#pragma once

#include "device/error.h"
#include "device/ll_packet.h"

typedef struct tccl_places {
  uint64_t unshared; /* an LL packet: whether peers cannot reach one of the buffers */
  /* As in an announcement. No segment's slot makes one of these look like a packet. */
  uint64_t buffers[TCCL_MAX_COALESCED][2];
} tccl_places;

static_assert(TCCL_MAX_SEGMENTS <= 1 << 15, "a place lacks the top bit, which every tag has");

/* One part, as a transfer needs it. */
typedef struct tccl_part {
  const char *places; /* rank 0's table in this rank's LL buffer, or NULL if there are no parts */
  const tccl_segment_table *segments;
  unsigned index;
  uint64_t bytes, block_bytes; /* of one block: the part's, and the whole call's */
} tccl_part;

TCCL_INLINE char *tccl_places_in(const tccl_dev_comm *comm, const tccl_cta *cta, unsigned holder,
                                 unsigned sender) {
  return cta->workspaces[holder] + tccl_ll_offset(comm->ranks, tccl_parity(cta->epoch), sender);
}

/* Of the part's block that the region lies in. */
TCCL_INLINE char *tccl_part_address(const tccl_part *part, tccl_region region) {
  const char *table = part->places + (size_t)region.rank * TCCL_LL_SLOT_BYTES;
  uint64_t place = ((const tccl_places *)table)->buffers[part->index][region.buffer];
  uint64_t base = tccl_load_guarded(&part->segments->bases[region.rank][place >> TCCL_OFFSET_BITS]);
  uint64_t block = (uint64_t)region.offset / part->block_bytes;
  return (char *)(uintptr_t)(base + (place & TCCL_OFFSET_MASK) + block * part->bytes);
}

/* For all threads of one CTA: a grant may arrive at any moment, and all must hear the same. */
TCCL_INLINE void tccl_send_places(const tccl_dev_comm *comm, const tccl_parts *parts,
                                  const tccl_cta *cta) {
  bool unshared = false;
  TCCL_ROLLED
  /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a coalesced call has parts. */
  for (unsigned at = tccl_thread(); at < 2 * parts->count; at += tccl_threads()) {
    tccl_location location = parts->locations[at / 2][at % 2];
    uint64_t own = (uintptr_t)parts->buffers[at / 2][at % 2];
    bool stands =
        location.slot != TCCL_UNSHARED_SLOT && tccl_stands(location, tccl_grant_of(comm, location));
    uint64_t place = stands ? tccl_place_of(location) : 0;
    unshared |= !stands;
    TCCL_ROLLED
    for (unsigned rank = 0; rank < comm->ranks; rank++) {
      tccl_places *table = (tccl_places *)tccl_places_in(comm, cta, rank, comm->rank);
      tccl_store_relaxed(&table->buffers[at / 2][at % 2], rank == comm->rank ? own : place);
    }
  }
  unshared = tccl_sync_any(unshared);
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_ranks(comm->ranks)) {
    tccl_places *table = (tccl_places *)tccl_places_in(comm, cta, rank, comm->rank);
    tccl_publish(&table->unshared, tccl_ll_packet(unshared, tccl_tag(cta->epoch)));
    tccl_wake(tccl_pad_of(cta, rank));
  }
}

/* For all threads. False if the CTA must stop. */
TCCL_INLINE bool tccl_receive_places(const tccl_dev_comm *comm, tccl_cta *cta) {
  uint32_t awaited = tccl_first_warp_ranks(comm->ranks);
  tccl_wait wait = TCCL_ZEROS;
  do {
    TCCL_FOR_OWN_RANKS(rank, awaited) {
      const tccl_places *table = (const tccl_places *)tccl_places_in(comm, cta, comm->rank, rank);
      uint64_t packet = tccl_consume(&table->unshared);
      if (tccl_tag_of(packet) != tccl_tag(cta->epoch)) continue;
      if ((uint32_t)packet) tccl_or(&cta->unshared, tccl_rank_bit(rank));
      awaited &= ~tccl_rank_bit(rank);
    }
  } while (awaited && tccl_keep_waiting(comm, cta, &wait, awaited));
  return !tccl_sync_stopped(cta);
}

/* For all threads. An input that lies in a gather's output stays. */
TCCL_COLD void tccl_poison_parts(const tccl_launch *launch, const tccl_parts *parts) {
  TCCL_ROLLED
  for (unsigned part = 0; launch->poisons_parts && part < parts->count; part++) {
    char *output = parts->buffers[part][TCCL_OUTPUT];
    uint64_t bytes = tccl_part_bytes(launch, parts, part, TCCL_OUTPUT);
    uint64_t input_at = (uintptr_t)parts->buffers[part][TCCL_INPUT] - (uintptr_t)output;
    bool keeps = launch->signature.collective == TCCL_ALL_GATHER && input_at < bytes;
    tccl_range before = {0, keeps ? input_at : bytes};
    tccl_range after = {before.end + tccl_part_bytes(launch, parts, part, TCCL_INPUT), bytes};
    tccl_poison(output, before);
    tccl_poison(output, after);
  }
}
