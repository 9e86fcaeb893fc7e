/* A pull moves aligned vectors of inputs that are shared. Any other buffer passes through the
 * staging, where a CTA copies its own range of each block. */
#pragma once

#include "device/peer_access.h"
#include "device/vector.h"

/* This thread's, where all of a CTA's share out a range. */
TCCL_INLINE tccl_vectors tccl_vectors_in(uint32_t begin, uint32_t end) {
  uint32_t offset = begin + tccl_thread() * TCCL_VECTOR_BYTES;
  tccl_vectors own = {offset, TCCL_VECTOR_THREADS * TCCL_VECTOR_BYTES, (int32_t)(end - offset)};
  return own;
}

TCCL_INLINE char *tccl_staging_of(const tccl_dev_comm *comm, const tccl_cta *cta, unsigned rank) {
  return cta->workspaces[rank] + comm->layout.staging_offset;
}

TCCL_INLINE char *tccl_staged_output(const tccl_launch *launch, const tccl_cta *cta) {
  return tccl_staging_of(&launch->comm, cta, launch->comm.rank) + launch->input_bytes;
}

/* For all threads: whole vectors' worth of bytes. It writes aligned vectors, and one's worth of
 * single bytes around them. */
TCCL_COLD void tccl_copy_range(char *to, const char *from, uint32_t begin, uint32_t end) {
  uint32_t head = (uint32_t)((0 - (uintptr_t)(to + begin)) % TCCL_VECTOR_BYTES);
  uint32_t edges = head ? (uint32_t)TCCL_VECTOR_BYTES : 0;
  TCCL_ROLLED
  for (uint32_t edge = tccl_thread(); edge < edges; edge += tccl_threads()) {
    uint32_t at = edge + (edge < head ? begin : end - edges);
    tccl_write_word(to + at, 1, tccl_read_word(from + at, 1));
  }
  TCCL_ROLLED
  for (tccl_vectors own = tccl_vectors_in(begin + head, end + head - edges);
       tccl_has_vector(own, 0); tccl_skip_vectors(&own, TCCL_FEW_VECTORS)) {
    tccl_vector copied[TCCL_VECTORS] = TCCL_ZEROS;
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
      uint32_t further = tccl_has_vector(own, v) ? v * own.stride : 0;
      copied[v] = tccl_read_any_vector(from + (own.offset + further));
    }
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
      if (tccl_has_vector(own, v)) tccl_write_vector(to + (own.offset + v * own.stride), copied[v]);
    }
  }
}

/* For all threads. The ranks that are `copying` are read in their staging from here on. Every rank
 * has read the same announcements, so all decide alike. False if the CTA must stop. */
TCCL_COLD bool tccl_stage_inputs(const tccl_launch *launch, const tccl_pull_program *program,
                                 tccl_cta *cta, uint32_t begin, uint32_t end) {
  const tccl_dev_comm *comm = &launch->comm;
  unsigned blocks = cta->copying & tccl_rank_bit(comm->rank) ? program->input_blocks : 0;
  TCCL_ROLLED
  for (unsigned block = 0; block < blocks; block++) {
    tccl_copy_range(tccl_staging_of(comm, cta, comm->rank) + (size_t)block * program->bytes,
                    launch->buffers[TCCL_INPUT] + program->offsets[TCCL_INPUT][block], begin, end);
  }
  TCCL_FOR_OWN_RANKS(rank, cta->copying & tccl_first_warp_ranks(comm->ranks)) {
    cta->buffers[rank][TCCL_INPUT] = tccl_staging_of(comm, cta, rank);
  }
  return tccl_sync_ranks(comm, cta, cta->rounds_before + 1);
}

/* For all threads. */
TCCL_COLD void tccl_unstage_output(const tccl_launch *launch, const tccl_pull_program *program,
                                   const tccl_cta *cta, uint32_t begin, uint32_t end) {
  unsigned blocks = program->form == TCCL_PULL_GATHER ? launch->comm.ranks : 1;
  tccl_sync();
  TCCL_ROLLED
  for (unsigned block = 0; block < blocks; block++) {
    tccl_copy_range(launch->buffers[TCCL_OUTPUT] + program->offsets[TCCL_OUTPUT][block],
                    tccl_staged_output(launch, cta) + (size_t)block * program->bytes, begin, end);
  }
}
