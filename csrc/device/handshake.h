/* The handshake of ranks on the device: claim an epoch, announce, agree, and leave. */
#pragma once

#include <string.h>

#include "device/error.h"
#include "device/ll_packet.h"

/* For thread 0. The busy word names the launch that holds the epoch, so its other CTAs (and the
 * workers behind a gate) get in, even after a failure, and any other launch does not. The three
 * accesses travel together; the second follows the first, being to the same word. */
TCCL_INLINE bool tccl_claim_epoch(const tccl_launch *launch, tccl_cta *cta) {
  tccl_state *state = launch->comm.state;
  tccl_claim_low_half(&state->busy, tccl_holder(launch->id));
  uint64_t busy = tccl_load_relaxed(&state->busy);
  uint64_t epoch = tccl_load_relaxed(&state->epoch);
  cta->epoch = epoch + 1;
  return (busy | TCCL_BARRED) == (tccl_idle_after(epoch) | tccl_holder(launch->id) | TCCL_BARRED);
}

/* For thread 0. The launch that was in the way may have ended since, and let a sibling in. Once the
 * word is barred nothing more gets in, so the launch's CTAs are all inside or all outside. */
TCCL_COLD bool tccl_join_siblings(const tccl_launch *launch, tccl_cta *cta, uint64_t error) {
  tccl_state *state = launch->comm.state;
  tccl_set_bits(&state->busy, TCCL_BARRED);
  tccl_fence(); /* the bar before the loads */
  uint64_t busy = tccl_load_relaxed(&state->busy);
  if ((uint32_t)busy != (tccl_holder(launch->id) | TCCL_BARRED)) return false;
  uint64_t epoch = tccl_load_relaxed(&state->epoch); /* which may lag behind the busy word */
  cta->epoch = epoch + (uint32_t)((busy >> 32) - epoch) + 1;
  tccl_stop(cta, error);
  return true;
}

/* For all threads of a CTA whose claim failed. False if it must enter after all, to fail with its
 * siblings. A stopped group may have no workspace any more, so only a fresh overlap is spread. */
TCCL_COLD bool tccl_refuse(const tccl_launch *launch, tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  uint64_t overlap = tccl_error_code(TCCL_OVERLAP, comm->rank, 0);
  uint64_t stopped = tccl_load_relaxed(&comm->state->stopped);
  uint64_t error = stopped ? stopped : overlap;
  if (tccl_sync_any(!stopped)) tccl_spread_error(comm, cta, overlap);
  if (tccl_sync_any(tccl_thread() == 0 && tccl_join_siblings(launch, cta, error))) return false;
  if (cta->index == 0) tccl_poison_output(launch);
  if (tccl_thread() == 0) tccl_report(comm, error);
  return true;
}

/* The LL buffers of the next call are unused until peers have seen this one's announcement. */
TCCL_COLD void tccl_clear_idle_ll_buffers(const tccl_dev_comm *comm, const tccl_cta *cta) {
  uint32_t offset = tccl_ll_offset(comm->ranks, tccl_parity(cta->epoch + 1), 0);
  tccl_ll_clear(cta->workspaces[comm->rank] + offset, comm->ranks * (uint32_t)TCCL_LL_SLOT_BYTES);
  tccl_fence(); /* the zeros before the announcement */
  tccl_sync();
}

TCCL_COLD bool tccl_blocks_are_granted(const tccl_launch *launch) {
  bool stand = true;
  TCCL_FOR_FIRST_RANKS(rank, TCCL_MAX_RANKS) {
    tccl_location location = launch->block_locations[rank];
    stand &= tccl_stands(location, tccl_grant_of(&launch->comm, location));
  }
  return stand;
}

/* For one thread: a grant may arrive at any moment, and every rank must hear the same. */
TCCL_INLINE void tccl_look_up_grants(const tccl_launch *launch, tccl_cta *cta) {
  uint64_t granted[2];
  TCCL_UNROLL
  for (unsigned buffer = TCCL_INPUT; buffer <= TCCL_OUTPUT; buffer++) {
    granted[buffer] = tccl_grant_of(&launch->comm, launch->locations[buffer]);
  }
  TCCL_UNROLL
  for (unsigned buffer = TCCL_INPUT; buffer <= TCCL_OUTPUT; buffer++) {
    tccl_location location = launch->locations[buffer];
    if (!tccl_stands(location, granted[buffer])) location.slot = TCCL_UNSHARED_SLOT;
    cta->own_buffers[buffer] = tccl_place_of(location);
  }
  if (launch->listed && !tccl_blocks_are_granted(launch)) {
    cta->own_buffers[launch->listed == 1U << TCCL_INPUT ? TCCL_INPUT : TCCL_OUTPUT] =
        TCCL_UNSHARED_PLACE;
  }
}

TCCL_INLINE uint64_t tccl_place_for(const tccl_launch *launch, const tccl_cta *cta,
                                    tccl_buffer buffer, unsigned rank) {
  uint64_t whole = cta->own_buffers[buffer];
  if (!(launch->listed >> buffer & 1) || whole >= TCCL_UNSHARED_PLACE) return whole;
  return tccl_place_of(launch->block_locations[rank]);
}

/* An LL call's announcement guards no data. Only a bulk call needs `blocks`. */
TCCL_INLINE void tccl_announce(const tccl_launch *launch, tccl_algorithm algorithm,
                               const tccl_blocks *blocks, const tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  bool locates = !tccl_is_ll(algorithm);
  TCCL_FOR_OWN_RANKS(
      rank, locates ? tccl_last_warp_ranks(comm->ranks) : tccl_first_warp_ranks(comm->ranks)) {
    tccl_announcement announcement = TCCL_ZEROS;
    if (algorithm != TCCL_ALGORITHM_PULL)
      announcement.factor = launch->factor_at ? *launch->factor_at : launch->factor;
    if (locates) {
      announcement.buffers[TCCL_INPUT] = tccl_place_for(launch, cta, TCCL_INPUT, rank);
      announcement.buffers[TCCL_OUTPUT] = tccl_place_for(launch, cta, TCCL_OUTPUT, rank);
      announcement.listed = launch->listed;
      announcement.rounds = launch->staged_rounds;
    }
    if (tccl_is_bulk(algorithm)) {
      announcement.buffers[TCCL_INPUT] += blocks->send_offsets[rank];
      announcement.block_bytes = blocks->send_bytes[rank];
    }
    uint32_t data[TCCL_ANNOUNCEMENT_WORDS];
    memcpy(data, &announcement, sizeof data);
    memcpy(data, &launch->signature, sizeof launch->signature); /* whole, not field by field */
    uint32_t tag = tccl_tag(cta->epoch);
    tccl_signal_pad *peer = tccl_pad_of(cta, rank);
    uint64_t *words = peer->announcements[tccl_parity(cta->epoch)][comm->rank];
    if (locates) {
      tccl_publish_earlier(&words[0], tccl_ll_packet(data[0], tag));
      tccl_store_relaxed(&words[1], tccl_ll_packet(data[1], tag));
    }
    TCCL_UNROLL
    for (unsigned w = locates ? 2 : 0; w < TCCL_ANNOUNCEMENT_WORDS; w += 2) {
      tccl_store_pair_if(true, &words[w], tccl_ll_packet(data[w], tag),
                         tccl_ll_packet(data[w + 1], tag));
    }
    tccl_wake(peer);
  }
}

/* A call that only reads them has nothing to release when it announces, or when it succeeds. */
TCCL_INLINE bool tccl_writes_peers_tensors(const tccl_launch *launch, tccl_algorithm algorithm) {
  return tccl_is_bulk(algorithm) && !tccl_is_moe(&launch->signature);
}

/* For all threads. False if the call must not run; then it has been dealt with.
 *
 * Peers that only read need no fence before the announcement. They read what earlier launches
 * wrote, and those writes were performed when tccl_dependent_launch_wait returned. */
TCCL_INLINE bool tccl_enter(const tccl_launch *launch, tccl_algorithm algorithm,
                            const tccl_blocks *blocks, tccl_cta *cta, unsigned index,
                            bool announces) {
  bool refused = tccl_thread() == 0 && !tccl_claim_epoch(launch, cta);
  if (tccl_is_helper_thread() && !tccl_is_ll(algorithm)) {
    uint64_t rounds = tccl_load_relaxed(&launch->comm.state->rounds);
    if (index == 0 && announces) tccl_look_up_grants(launch, cta);
    cta->rounds_before = rounds;
  }
  if (index == 0 && announces && tccl_writes_peers_tensors(launch, algorithm) &&
      tccl_last_warp_ranks(launch->comm.ranks)) {
    tccl_fence_earlier(); /* the buffers before the announcement, while the epoch is claimed */
  }
  if (!tccl_begin_cta(&launch->comm, cta, index, refused) && tccl_refuse(launch, cta)) return false;
  if (index == 0 && announces) {
    if (cta->epoch % TCCL_CLEAR_PERIOD < 2) tccl_clear_idle_ll_buffers(&launch->comm, cta);
    tccl_announce(launch, algorithm, blocks, cta);
  }
  return true;
}

/* Reads the first `count` words. False unless all have the tag. */
TCCL_INLINE bool tccl_read_announcement(const uint64_t *words, unsigned count, uint32_t tag,
                                        tccl_announcement *announcement) {
  uint64_t read[TCCL_ANNOUNCEMENT_WORDS] = TCCL_ZEROS;
  TCCL_UNROLL
  for (unsigned w = 0; w < TCCL_ANNOUNCEMENT_WORDS; w += 2) {
    if (w < count) tccl_load_pair_if(true, &words[w], &read[w], &read[w + 1]);
  }
  uint32_t data[TCCL_ANNOUNCEMENT_WORDS];
  uint32_t stale = 0;
  TCCL_UNROLL
  for (unsigned w = 0; w < TCCL_ANNOUNCEMENT_WORDS; w++) {
    data[w] = (uint32_t)read[w];
    if (w < count) stale |= tccl_tag_of(read[w]) ^ tag;
  }
  memcpy(announcement, data, sizeof data);
  return !stale;
}

TCCL_INLINE bool tccl_same_signature(const tccl_signature *a, const tccl_signature *b) {
  uint64_t x[3];
  uint64_t y[3];
  static_assert(sizeof x == sizeof *a, "a signature is three words");
  memcpy(x, a, sizeof x);
  memcpy(y, b, sizeof y);
  return !((x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]));
}

/* Consumes the announcement at `words`. The table's loads go first, so that the two overlap: their
 * addresses come from the announcement, and the entries were complete before its grant. */
TCCL_INLINE void tccl_locate_buffers(const tccl_launch *launch, tccl_algorithm algorithm,
                                     tccl_cta *cta, unsigned rank,
                                     const tccl_announcement *announcement, const uint64_t *words) {
  const bool pulls = algorithm == TCCL_ALGORITHM_PULL;
  uint64_t bases[2] = TCCL_ZEROS;
  bool unshared = false;
  TCCL_UNROLL
  for (unsigned buffer = TCCL_INPUT; buffer <= TCCL_OUTPUT; buffer++) {
    if (pulls && buffer == TCCL_OUTPUT) continue;
    uint64_t slot = announcement->buffers[buffer] >> TCCL_OFFSET_BITS;
    bases[buffer] =
        tccl_load_relaxed(&launch->comm.segments->bases[rank][slot % TCCL_MAX_SEGMENTS]);
    unshared |= slot == TCCL_UNSHARED_SLOT;
  }
  tccl_consume(words);
  if (!pulls) cta->rounds[rank] = announcement->rounds;
  if (unshared || (pulls && announcement->rounds)) {
    if (unshared) tccl_or(&cta->unshared, tccl_rank_bit(rank));
    tccl_or(&cta->copying, tccl_rank_bit(rank));
  }
  TCCL_UNROLL
  for (unsigned buffer = TCCL_INPUT; buffer <= TCCL_OUTPUT; buffer++) {
    if (pulls && buffer == TCCL_OUTPUT) continue;
    uint64_t address = bases[buffer] + (announcement->buffers[buffer] & TCCL_OFFSET_MASK);
    if (announcement->listed >> buffer & 1) address -= launch->block_offset;
    uint64_t own = (uintptr_t)launch->buffers[buffer] + (pulls ? launch->own_shift : 0);
    cta->buffers[rank][buffer] = (char *)(uintptr_t)(rank == launch->comm.rank ? own : address);
  }
}

/* A failure that already stands, such as two replays at once, is the cause of what differs. */
TCCL_INLINE void tccl_stop_on_mismatch(const tccl_dev_comm *comm, tccl_cta *cta, unsigned rank) {
  uint64_t standing = tccl_load_relaxed(&tccl_pad_of(cta, comm->rank)->error);
  tccl_stop(cta,
            standing ? standing : tccl_error_code(TCCL_MISMATCH, comm->rank, tccl_rank_bit(rank)));
}

/* Reads every rank's announcement into the CTA, or gives it an error. Follow it with a barrier. */
TCCL_INLINE void tccl_agree(const tccl_launch *launch, tccl_algorithm algorithm,
                            const tccl_blocks *blocks, tccl_cta *cta) {
  const tccl_dev_comm *comm = &launch->comm;
  const tccl_signal_pad *own = tccl_pad_of(cta, comm->rank);
  bool locates = !tccl_is_ll(algorithm);
  unsigned count =
      locates ? TCCL_ANNOUNCEMENT_WORDS : offsetof(tccl_announcement, buffers) / sizeof(uint32_t);
  uint32_t awaited = tccl_first_warp_ranks(comm->ranks);
  tccl_wait wait = TCCL_ZEROS;
  do {
    TCCL_FOR_OWN_RANKS(rank, awaited) {
      const uint64_t *words = own->announcements[tccl_parity(cta->epoch)][rank];
      tccl_announcement announcement;
      if (!tccl_read_announcement(words, count, tccl_tag(cta->epoch), &announcement)) continue;
      if (!tccl_same_signature(&announcement.signature, &launch->signature)) {
        tccl_stop_on_mismatch(comm, cta, rank);
        return;
      }
      awaited &= ~tccl_rank_bit(rank);
      if (algorithm != TCCL_ALGORITHM_PULL) cta->factors[rank] = announcement.factor;
      if (!locates) continue;
      if (tccl_is_bulk(algorithm) && announcement.block_bytes != blocks->receive_bytes[rank]) {
        tccl_stop_on_size(comm, cta, rank, announcement.block_bytes, blocks->receive_bytes[rank]);
        return;
      }
      tccl_locate_buffers(launch, algorithm, cta, rank, &announcement, words);
    }
    /* A call that locates buffers also needs the ranks that have announced, so their death ends it
     * too. */
  } while (awaited && tccl_keep_waiting(comm, cta, &wait, locates ? awaited | wait.gone : awaited));
}

/* One warp waits here for the other ranks, ahead of a launch that would hold whole SMs meanwhile.
 * An error is left for that launch to find and act on. */
TCCL_INLINE void tccl_run_gate(const tccl_launch *launch, const tccl_blocks *blocks,
                               tccl_cta *cta) {
  tccl_dependent_launch_wait();
  tccl_algorithm algorithm = (tccl_algorithm)launch->signature.algorithm;
  if (!tccl_enter(launch, algorithm, blocks, cta, 0, true)) return;
  tccl_agree(launch, algorithm, blocks, cta);
  if (tccl_sync_stopped(cta)) {
    tccl_spread_error(&launch->comm, cta, tccl_cta_error(&launch->comm, cta));
  }
  if (tccl_thread() == 0) tccl_add(&launch->comm.state->counters.gated_calls, 1);
}

typedef enum tccl_departure { TCCL_EARLY, TCCL_LAST, TCCL_LAST_OF_FAILED } tccl_departure;

/* For all threads, after a barrier: tells the peers that this CTA is done with their memory. */
TCCL_INLINE void tccl_say_done(const tccl_dev_comm *comm, const tccl_cta *cta, bool failed,
                               bool wrote) {
  TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_peers(comm)) {
    uint64_t *flag = &tccl_pad_of(cta, rank)->done[cta->index][comm->rank];
    if (wrote) {
      tccl_publish(flag, 2 * cta->epoch + failed);
    } else {
      tccl_publish_reads(flag, 2 * cta->epoch + failed);
    }
    tccl_wake(tccl_pad_of(cta, rank));
  }
}

/* For all threads, once the CTA's transfers have drained. */
TCCL_INLINE tccl_departure tccl_depart(const tccl_launch *launch, tccl_algorithm algorithm,
                                       tccl_cta *cta) {
  const uint32_t failure = 1U << 16;
  const tccl_dev_comm *comm = &launch->comm;
  bool failed = tccl_sync_stopped(cta);
  if (failed) {
    tccl_spread_error(comm, cta, tccl_cta_error(comm, cta));
    tccl_sync();
  }
  /* The next launch may fill the GPU, so no CTA that this one waits for can be left to start. */
  if (tccl_is_ll(algorithm) || (tccl_is_bulk(algorithm) && !cta->absent))
    tccl_dependent_launch_trigger();
  /* A failed CTA has written its error. What a pull relays is polled, and what a combine stages was
   * published by its round. */
  bool wrote = failed || tccl_writes_peers_tensors(launch, algorithm);
  if (!tccl_is_ll(algorithm)) tccl_say_done(comm, cta, failed, wrote);
  if (launch->signature.ctas == 1) return failed ? TCCL_LAST_OF_FAILED : TCCL_LAST;

  if (tccl_is_helper_thread()) {
    uint32_t *departures = &comm->state->departures;
    /* Only a failure leaves something for the last CTA to read. */
    uint32_t ticket = failed ? tccl_count_published(departures, failure + 1) + failure + 1
                             : tccl_count(departures, 1) + 1;
    if (ticket % failure == launch->signature.ctas) tccl_count(departures, 0 - ticket);
    cta->ticket = ticket;
  }
  tccl_sync();
  if (cta->ticket % failure != launch->signature.ctas) return TCCL_EARLY;
  return cta->ticket >= failure ? TCCL_LAST_OF_FAILED : TCCL_LAST;
}

/* For all threads of the last CTA. The next launch follows this one, and needs no fence. */
TCCL_INLINE void tccl_end_call(const tccl_launch *launch, tccl_cta *cta, bool failed,
                               tccl_path path) {
  tccl_state *state = launch->comm.state;
  if (failed) {
    tccl_fence(); /* a failed CTA's departure before the load of its error */
    tccl_sync();
    tccl_end_in_failure(launch, cta, tccl_load_relaxed(&state->stopped));
  }
  if (tccl_thread() != 0) return;
  if (!failed) tccl_tally_call(&state->counters.paths[path], launch->counted_bytes);
  if (!failed && (int32_t)launch->signature.place > 0) state->last_place = launch->signature.place;
  tccl_store_relaxed(&state->epoch, cta->epoch);
  tccl_add(&state->busy, tccl_idle_after(1) - tccl_holder(launch->id));
}
