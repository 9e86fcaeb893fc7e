/* Pull: threads read the ranks' inputs, and write only this rank's output. With no write to a
 * peer's tensor there is nothing to release, so it is for calls too small to repay a direct one's
 * fences. An instruction costs such a call more than a byte does, so each form has a kernel. */
#pragma once

#include "device/cells.h"
#include "device/lamport.h"
#include "device/pull_staging.h"

/* One thread's view of a pull. On the GPU the first four fields are constants of the kernel. */
typedef struct tccl_pull_call {
  tccl_pull_form form;
  unsigned most_ranks; /* a bound on the ranks, which keeps the terms in registers */
  tccl_dtype dtype;    /* of a sum */
  bool has_epilogue;   /* which takes the results, so that the body writes no output */
  const tccl_launch *launch;
  const tccl_pull_program *program;
  tccl_cta *cta;
  /* Set by tccl_prepare_pull. */
  uint32_t begin, end; /* the CTA's range */
  float scale;         /* of a sum */
} tccl_pull_call;

/* The bound is under twice the ranks, so a kernel knows that of its lower half. */
TCCL_INLINE bool tccl_is_rank(const tccl_pull_call *call, unsigned rank) {
  return rank <= call->most_ranks / 2 || rank < call->launch->comm.ranks;
}

TCCL_INLINE const char *tccl_pulled_input(const tccl_pull_call *call, unsigned rank) {
  return call->cta->buffers[rank][TCCL_INPUT];
}

/* Sums lie there, and in the staging, as they do in the output. */
TCCL_INLINE char *tccl_relay_of(const tccl_pull_call *call, unsigned rank) {
  return call->cta->workspaces[rank] +
         tccl_lamport_offset(call->launch->comm.ranks, tccl_parity(call->cta->epoch));
}

TCCL_INLINE unsigned tccl_shard_owner(const tccl_pull_call *call, uint32_t offset) {
  unsigned owner = 0;
  TCCL_FOR_FIRST_RANKS(rank, call->most_ranks - 1) {
    owner += offset - call->begin >= (rank + 1) * call->program->shard_bytes;
  }
  return owner;
}

/* In rank order, in float32. */
TCCL_INLINE uint64_t tccl_sum_words(const tccl_pull_call *call, const uint64_t *terms) {
  const tccl_dtype dtype = call->dtype;
  uint64_t sums = 0;
  TCCL_FOR_CELLS(shift) {
    float low = tccl_low_of(dtype, (uint32_t)(terms[0] >> shift));
    float high = tccl_high_of(dtype, (uint32_t)(terms[0] >> shift));
    TCCL_FOR_FIRST_RANKS(rank, call->most_ranks) {
      if (!rank || !tccl_is_rank(call, rank)) continue;
      low += tccl_low_of(dtype, (uint32_t)(terms[rank] >> shift));
      high += tccl_high_of(dtype, (uint32_t)(terms[rank] >> shift));
    }
    if (!call->has_epilogue) {
      low *= call->scale;
      high *= call->scale;
    }
    sums |= (uint64_t)tccl_cell_of(dtype, low, high) << shift;
  }
  return sums;
}

/* The ranks' terms of a thread's first vectors, side by side. */
typedef struct tccl_terms {
  uint64_t low[TCCL_VECTORS], high[TCCL_VECTORS];
} tccl_terms;

TCCL_INLINE void tccl_pull_terms(const tccl_pull_call *call, tccl_vectors own, tccl_terms *terms) {
  const char *inputs[TCCL_MAX_RANKS] = TCCL_ZEROS;
  TCCL_FOR_FIRST_RANKS(rank, call->most_ranks) {
    inputs[rank] = tccl_pulled_input(call, rank) + (call->program->input_offset + own.offset);
  }
  TCCL_FOR_VECTORS(term, TCCL_VECTORS / call->most_ranks * call->most_ranks) {
    unsigned rank = term % call->most_ranks;
    unsigned vector = term / call->most_ranks;
    if (!tccl_has_vector(own, vector) || !tccl_is_rank(call, rank)) continue;
    tccl_vector read = tccl_read_vector(inputs[rank] + (size_t)vector * own.stride);
    terms->low[term] = read.low;
    terms->high[term] = read.high;
  }
}

TCCL_INLINE tccl_vector tccl_sum_terms(const tccl_pull_call *call, const tccl_terms *terms,
                                       unsigned vector) {
  unsigned first = vector * call->most_ranks;
  tccl_vector sum = {tccl_sum_words(call, &terms->low[first]),
                     tccl_sum_words(call, &terms->high[first])};
  return sum;
}

/* Returns the sum as the peers get it, so that all ranks have the same NaNs too. */
TCCL_INLINE tccl_vector tccl_relay_sum(const tccl_pull_call *call, char *const *relays,
                                       uint32_t offset, tccl_vector sum) {
  sum.low = tccl_lamport_sendable(sum.low);
  sum.high = tccl_lamport_sendable(sum.high);
  TCCL_FOR_FIRST_RANKS(rank, call->most_ranks) {
    bool wanted =
        tccl_is_rank(call, rank) && (call->has_epilogue || rank != call->launch->comm.rank);
    tccl_store_result_if(wanted, (uint64_t *)(relays[rank] + offset), ~sum.low, ~sum.high);
  }
  return sum;
}

/* Where this rank's shard of the CTA's range begins and ends. */
TCCL_INLINE uint32_t tccl_shard_edge(const tccl_pull_call *call, unsigned after) {
  uint32_t edge = call->begin + (call->launch->comm.rank + after) * call->program->shard_bytes;
  return edge < call->end ? edge : call->end;
}

/* For all threads: sums the CTA's range, or this rank's shard of it. */
TCCL_INLINE void tccl_sum_range(const tccl_pull_call *call, char *output) {
  const tccl_dev_comm *comm = &call->launch->comm;
  const unsigned count = TCCL_VECTORS / call->most_ranks;
  tccl_vectors own = call->form == TCCL_PULL_SUM
                         ? tccl_vectors_in(call->begin, call->end)
                         : tccl_vectors_in(tccl_shard_edge(call, 0), tccl_shard_edge(call, 1));
  TCCL_ROLLED
  for (; tccl_has_vector(own, 0); tccl_skip_vectors(&own, count)) {
    tccl_terms terms = TCCL_ZEROS;
    tccl_pull_terms(call, own, &terms);
    char *relays[TCCL_MAX_RANKS] = TCCL_ZEROS;
    TCCL_FOR_FIRST_RANKS(rank, call->form == TCCL_PULL_RELAYED ? call->most_ranks : 0) {
      relays[rank] = tccl_relay_of(call, rank) + own.offset;
    }
    char *staging = tccl_staging_of(comm, call->cta, comm->rank) + own.offset;
    TCCL_FOR_VECTORS(v, count) {
      if (!tccl_has_vector(own, v)) break;
      uint32_t further = v * own.stride;
      tccl_vector sum = tccl_sum_terms(call, &terms, v);
      if (call->form == TCCL_PULL_RELAYED) sum = tccl_relay_sum(call, relays, further, sum);
      if (call->form == TCCL_PULL_TWICE) tccl_write_vector(staging + further, sum);
      if (!call->has_epilogue) tccl_write_vector(output + own.offset + further, sum);
    }
  }
}

/* Waits for the relayed sums at the offsets of the thread's first TCCL_FEW_VECTORS, and clears
 * their places. If the CTA gets a reason to stop, they are NaNs. */
TCCL_INLINE void tccl_take_relayed(const tccl_pull_call *call, tccl_vectors own,
                                   const uint32_t *offsets, tccl_vector *sums) {
  const tccl_dev_comm *comm = &call->launch->comm;
  char *relay = tccl_relay_of(call, comm->rank);
  for (tccl_wait wait = tccl_indirect_wait();;) {
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
      sums[v].low = sums[v].high = UINT64_MAX;
      tccl_load_result_if(tccl_has_vector(own, v), (uint64_t *)(relay + offsets[v]), &sums[v].low,
                          &sums[v].high);
    }
    uint32_t missing = UINT32_MAX;
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS)
    missing = sums[v].low && sums[v].high ? missing : offsets[v];
    if (missing == UINT32_MAX) break;
    if (tccl_keep_waiting(comm, call->cta, &wait, tccl_rank_bit(tccl_shard_owner(call, missing))))
      continue;
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) sums[v].low = sums[v].high = 0;
    break;
  }
  TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
    tccl_store_pair_if(tccl_has_vector(own, v), (uint64_t *)(relay + offsets[v]), 0, 0);
    sums[v].low = ~sums[v].low;
    sums[v].high = ~sums[v].high;
  }
}

/* For all threads: the peers' shards, which they count through as if this rank's were cut out. */
TCCL_INLINE void tccl_take_shards(const tccl_pull_call *call, char *output) {
  uint32_t cut = tccl_shard_edge(call, 0);
  uint32_t cut_bytes = tccl_shard_edge(call, 1) - cut;
  TCCL_ROLLED
  for (tccl_vectors own = tccl_vectors_in(call->begin, call->end - cut_bytes);
       tccl_has_vector(own, 0); tccl_skip_vectors(&own, TCCL_FEW_VECTORS)) {
    uint32_t offsets[TCCL_VECTORS] = TCCL_ZEROS;
    tccl_vector sums[TCCL_VECTORS];
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
      offsets[v] = own.offset + v * own.stride;
      if (offsets[v] >= cut) offsets[v] += cut_bytes;
    }
    tccl_take_relayed(call, own, offsets, sums);
    TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
      if (tccl_has_vector(own, v)) tccl_write_vector(output + offsets[v], sums[v]);
    }
  }
}

/* For all threads: copies each rank's block, or its shard of the sum. A thread's loads go to all
 * ranks at once, which keeps every link busy. */
TCCL_INLINE void tccl_gather_range(const tccl_pull_call *call, char *output, bool staged) {
  const tccl_dev_comm *comm = &call->launch->comm;
  const tccl_pull_program *program = call->program;
  const unsigned turns = TCCL_VECTORS / call->most_ranks;
  const bool sharded = call->form == TCCL_PULL_TWICE;
  const uint32_t pitch = sharded ? program->shard_bytes : program->bytes;
  const bool has_own = sharded || (program->in_place && !staged);
  TCCL_ROLLED
  for (tccl_vectors own = tccl_vectors_in(call->begin, sharded ? call->begin + pitch : call->end);
       tccl_has_vector(own, 0); tccl_skip_vectors(&own, turns)) {
    tccl_vector taken[TCCL_VECTORS] = TCCL_ZEROS;
    bool wanted[TCCL_VECTORS] = TCCL_ZEROS;
    TCCL_FOR_VECTORS(v, turns * call->most_ranks) {
      unsigned rank = v % call->most_ranks;
      uint32_t further = v / call->most_ranks * own.stride;
      uint32_t offset = own.offset + rank * pitch;
      wanted[v] = tccl_has_vector(own, v / call->most_ranks) && (!has_own || rank != comm->rank) &&
                  (sharded ? offset + further < call->end : tccl_is_rank(call, rank));
      const char *from = sharded
                             ? tccl_staging_of(comm, call->cta, rank) + offset
                             : tccl_pulled_input(call, rank) + (program->input_offset + own.offset);
      if (wanted[v]) taken[v] = tccl_read_vector(from + further);
    }
    TCCL_FOR_VECTORS(v, turns * call->most_ranks) {
      unsigned rank = v % call->most_ranks;
      char *to = output + own.offset +
                 (sharded || staged ? (uint64_t)rank * pitch : program->offsets[TCCL_OUTPUT][rank]);
      if (wanted[v]) tccl_write_vector(to + (size_t)(v / call->most_ranks) * own.stride, taken[v]);
    }
  }
}

/* For an epilogue: takes an all_reduce's results for the thread's first TCCL_FEW_VECTORS, which lie
 * in the CTA's range, once each. For those that it does not have, it gets zeros. */
TCCL_INLINE void tccl_pull_results(const tccl_pull_call *call, tccl_vectors own,
                                   tccl_vector *results) {
  uint32_t offsets[TCCL_VECTORS] = TCCL_ZEROS;
  TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) offsets[v] = own.offset + v * own.stride;
  if (call->form == TCCL_PULL_RELAYED) {
    tccl_take_relayed(call, own, offsets, results);
    return;
  }
  tccl_terms terms = TCCL_ZEROS;
  if (call->form == TCCL_PULL_SUM) tccl_pull_terms(call, own, &terms); /* of two ranks */
  TCCL_FOR_VECTORS(v, TCCL_FEW_VECTORS) {
    results[v].low = results[v].high = 0;
    if (!tccl_has_vector(own, v)) continue;
    unsigned owner = tccl_shard_owner(call, offsets[v]);
    results[v] =
        call->form == TCCL_PULL_SUM
            ? tccl_sum_terms(call, &terms, v)
            : tccl_read_vector(tccl_staging_of(&call->launch->comm, call->cta, owner) + offsets[v]);
  }
}

/* Of those that the ranks count in their `progress`. */
TCCL_INLINE uint32_t tccl_pull_rounds(const tccl_pull_call *call) {
  return (call->cta->copying ? 1U : 0U) + (call->form == TCCL_PULL_TWICE ? 1U : 0U);
}

/* For all threads, up to the epilogue. False if the CTA must stop. */
TCCL_INLINE bool tccl_pull_body(const tccl_pull_call *call) {
  const tccl_launch *launch = call->launch;
  const tccl_dev_comm *comm = &launch->comm;
  tccl_cta *cta = call->cta;
  if (cta->copying && !tccl_stage_inputs(launch, call->program, cta, call->begin, call->end))
    return false;
  if (call->form == TCCL_PULL_SUM && call->has_epilogue) return true;
  char *output = launch->buffers[TCCL_OUTPUT];
  unsigned skew = call->form == TCCL_PULL_GATHER ? call->program->skews[TCCL_OUTPUT] : 0;
  bool stages_output = !call->has_epilogue && ((uintptr_t)output | skew) % TCCL_VECTOR_BYTES;
  if (stages_output) output = tccl_staged_output(launch, cta);

  if (call->form != TCCL_PULL_GATHER) tccl_sum_range(call, output);
  if (call->form == TCCL_PULL_RELAYED) {
    TCCL_FOR_OWN_RANKS(rank, tccl_first_warp_peers(comm)) tccl_wake(tccl_pad_of(cta, rank));
    if (!call->has_epilogue) tccl_take_shards(call, output);
  } else if (call->form == TCCL_PULL_TWICE) {
    if (!tccl_sync_ranks(comm, cta, cta->rounds_before + tccl_pull_rounds(call))) return false;
    if (!call->has_epilogue) tccl_gather_range(call, output, stages_output);
  } else if (call->form == TCCL_PULL_GATHER) {
    tccl_gather_range(call, output, stages_output);
  }
  if (stages_output) tccl_unstage_output(launch, call->program, cta, call->begin, call->end);
  return true;
}
