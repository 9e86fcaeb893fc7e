#include "plan/lower.h"

#include <string.h>

#include "base/numbers.h"
#include "plan/traits.h"

static bool is_needless(const tccl_shape *shape, const tccl_task *task) {
  bool own_copy = task->operation == TCCL_COPY && task->sources[0].rank == shape->rank &&
                  task->sources[0].buffer == TCCL_INPUT && task->destination.rank == shape->rank &&
                  task->destination.buffer == TCCL_OUTPUT;
  return !task->bytes || (own_copy && shape->in_place);
}

static bool same_load(const tccl_task *a, const tccl_task *b) {
  return a->phase == b->phase && a->bytes == b->bytes && a->source_count == b->source_count &&
         !memcmp(a->sources, b->sources, a->source_count * sizeof(tccl_region));
}

/* By phase, and then from the next rank onwards, so that no two ranks start on the same link. */
static unsigned order_of(const tccl_shape *shape, const tccl_task *task) {
  bool pulls = task->source_count == 1 && task->sources[0].rank != shape->rank;
  unsigned peer = pulls ? task->sources[0].rank : task->destination.rank;
  return task->phase * shape->ranks + (peer + shape->ranks - shape->rank - 1) % shape->ranks;
}

static size_t sort_own_tasks(const tccl_shape *shape, const tccl_plan *plan,
                             const tccl_task **own) {
  size_t count = 0;
  for (size_t t = 0; t < plan->count; t++) {
    const tccl_task *task = &plan->tasks[t];
    if (task->rank != shape->rank || is_needless(shape, task)) continue;
    size_t at = count++;
    for (; at && order_of(shape, own[at - 1]) > order_of(shape, task); at--) own[at] = own[at - 1];
    own[at] = task;
  }
  return count;
}

/* Tasks that load the same bytes become one entry with many stores. */
static void merge_own_tasks(const tccl_shape *shape, const tccl_plan *plan, tccl_program *program) {
  const tccl_task *own[3 * TCCL_MAX_RANKS];
  size_t count = sort_own_tasks(shape, plan, own);
  *program = (tccl_program){.rounds = 1, .first_phase = TCCL_COMBINE};
  uint8_t regions = 0;
  for (size_t t = 0; t < count; t++) {
    const tccl_task *task = own[t];
    if (!task) continue;
    tccl_entry *entry = &program->entries[program->entry_count++];
    *entry = (tccl_entry){.bytes = task->bytes,
                          .first_region = regions,
                          .sources = task->source_count,
                          .operation = task->operation,
                          .phase = task->phase};
    for (unsigned s = 0; s < task->source_count; s++) {
      program->regions[regions++] = task->sources[s];
    }
    for (size_t other = t; other < count; other++) {
      if (!own[other] || !same_load(task, own[other])) continue;
      program->regions[regions++] = own[other]->destination;
      entry->destinations++;
      own[other] = NULL;
    }
  }
}

void tccl_lower_ll(const tccl_lowering *of, tccl_program *program) {
  merge_own_tasks(of->shape, of->plan, program);
}

/* A shard's result comes back from the rank that its terms were sent to. */
static void pack_delivery(const tccl_region *ends, tccl_ll_entries *sent) {
  for (tccl_ll_entry *entry = sent->entries; entry < sent->entries + sent->count; entry++) {
    if (entry->ranks != tccl_rank_bit((unsigned)ends[0].offset)) continue;
    entry->output_offset = ends[1].offset;
  }
}

void tccl_pack_ll(const tccl_program *program, tccl_ll_program *packed) {
  *packed = (tccl_ll_program){0};
  for (unsigned e = 0; e < program->entry_count; e++) {
    const tccl_entry *entry = &program->entries[e];
    if (entry->phase == TCCL_DELIVER) {
      pack_delivery(&program->regions[entry->first_region], &packed->sent);
      continue;
    }
    bool sent = entry->phase == TCCL_PREPARE;
    tccl_ll_entry added = {.bytes = (uint32_t)entry->bytes};
    for (unsigned r = 0; r < entry->sources + entry->destinations; r++) {
      tccl_region region = program->regions[entry->first_region + r];
      if (region.buffer == TCCL_INPUT) added.input_offset = region.offset;
      if (region.buffer == TCCL_OUTPUT) added.output_offset = region.offset;
      if (sent == (r < entry->sources)) continue;
      bool arrives = !sent && region.buffer == TCCL_LL_BUFFER;
      added.ranks |= tccl_rank_bit(arrives ? (unsigned)region.offset : region.rank);
    }
    tccl_ll_entries *list = sent ? &packed->sent : &packed->received;
    list->entries[list->count++] = added;
    if (entry->operation == TCCL_REDUCE_IN_ORDER) packed->reduces = true;
  }
}

void tccl_lower_direct(const tccl_lowering *of, tccl_program *program) {
  merge_own_tasks(of->shape, of->plan, program);
  uint64_t line = 0;
  for (unsigned e = 0; e < program->entry_count; e++) {
    program->entries[e].start = line;
    line += tccl_round_up(program->entries[e].bytes, TCCL_CUT_BYTES);
  }
  program->share = tccl_shard_bytes(line, of->ctas);
}

static uint64_t longest_task(const tccl_plan *plan) {
  uint64_t longest = 1;
  for (size_t t = 0; t < plan->count; t++) longest = tccl_max(longest, plan->tasks[t].bytes);
  return longest;
}

void tccl_lower_paced(const tccl_lowering *of, tccl_program *program) {
  merge_own_tasks(of->shape, of->plan, program);
  /* No round may wait for the next window of input, nor a window of output for the next round. */
  uint64_t share =
      tccl_paces_output(of->shape->collective)
          ? tccl_round_up(tccl_divide_up(of->shape->window_bytes, of->ctas), TCCL_CUT_BYTES)
          : tccl_round_down(of->shape->window_bytes / of->ctas, TCCL_CUT_BYTES);
  program->share = program->window = tccl_max(share, TCCL_CUT_BYTES);
  program->rounds = (uint32_t)tccl_divide_up(longest_task(of->plan), program->share * of->ctas);
}

void tccl_lower_accumulating(const tccl_lowering *of, tccl_program *program) {
  merge_own_tasks(of->shape, of->plan, program);
  program->share = tccl_shard_bytes(program->entries[0].bytes, of->ctas);
  /* With one peer, nothing is visited twice. */
  program->window =
      of->shape->ranks == 2 ? program->share : tccl_min(program->share, of->budget->cached_bytes);
}

void tccl_lower_staged(const tccl_lowering *of, tccl_program *program) {
  merge_own_tasks(of->shape, of->plan, program);
  uint64_t longest = longest_task(of->plan);
  uint8_t last_phase = TCCL_COMBINE;
  for (size_t t = 0; t < of->plan->count; t++) {
    const tccl_task *task = &of->plan->tasks[t];
    if (task->phase < program->first_phase) program->first_phase = task->phase;
    if (task->phase > last_phase) last_phase = task->phase;
  }
  uint64_t slot_bytes = tccl_min(of->budget->staging_bytes / 2 / of->ctas / of->shape->ranks,
                                 of->budget->window_limit);
  uint64_t window = tccl_round_down(slot_bytes, TCCL_CUT_BYTES);
  /* All ranks must cut alike, so the window cannot depend on counts that only this one knows. */
  if (!of->shape->private_counts) {
    uint64_t windows = tccl_divide_up(longest, window * of->ctas) * of->ctas;
    window = tccl_round_up(tccl_divide_up(longest, windows), TCCL_CUT_BYTES);
  }
  program->share = program->window = window;
  /* So some CTAs keep the link busy while others copy at home. Finer turns within a CTA would not
   * pay: a transfer takes as long to start as 64 KiB take to store. */
  program->staggered = true;
  program->rounds =
      (uint32_t)tccl_divide_up(longest, window * of->ctas) + last_phase - program->first_phase;
}
