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

void tccl_lower_one_shot(const tccl_shape *shape, const tccl_plan *plan, tccl_program *program) {
  merge_own_tasks(shape, plan, program);
}

/* A shard's result comes back from the rank that its terms were sent to. */
static void pack_delivery(const tccl_region *ends, tccl_bundles *sent) {
  for (tccl_bundle *bundle = sent->bundles; bundle < sent->bundles + sent->count; bundle++) {
    if (bundle->ranks != tccl_rank_bit((unsigned)ends[0].offset)) continue;
    bundle->output_offset = (uint32_t)ends[1].offset;
  }
}

void tccl_pack_one_shot(const tccl_program *program, tccl_waybill *waybill) {
  *waybill = (tccl_waybill){0};
  for (unsigned e = 0; e < program->entry_count; e++) {
    const tccl_entry *entry = &program->entries[e];
    if (entry->phase == TCCL_DELIVER) {
      pack_delivery(&program->regions[entry->first_region], &waybill->sent);
      continue;
    }
    bool sent = entry->phase == TCCL_PREPARE;
    tccl_bundle bundle = {.bytes = (uint32_t)entry->bytes};
    for (unsigned r = 0; r < entry->sources + entry->destinations; r++) {
      tccl_region region = program->regions[entry->first_region + r];
      if (region.buffer == TCCL_INPUT) bundle.input_offset = (uint32_t)region.offset;
      if (region.buffer == TCCL_OUTPUT) bundle.output_offset = (uint32_t)region.offset;
      if (sent == (r < entry->sources)) continue;
      bool arrives = !sent && region.buffer == TCCL_INBOX;
      bundle.ranks |= tccl_rank_bit(arrives ? (unsigned)region.offset : region.rank);
    }
    tccl_bundles *list = sent ? &waybill->sent : &waybill->received;
    list->bundles[list->count++] = bundle;
    if (entry->operation == TCCL_FOLD) waybill->folds = true;
  }
}

void tccl_lower_direct(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                       tccl_program *program) {
  merge_own_tasks(shape, plan, program);
  uint64_t line = 0;
  for (unsigned e = 0; e < program->entry_count; e++) {
    program->entries[e].start = line;
    line += tccl_round_up(program->entries[e].bytes, TCCL_CUT_BYTES);
  }
  program->share = tccl_shard_bytes(line, ctas);
}

static uint64_t longest_task(const tccl_plan *plan) {
  uint64_t longest = 1;
  for (size_t t = 0; t < plan->count; t++) longest = tccl_max(longest, plan->tasks[t].bytes);
  return longest;
}

void tccl_lower_paced(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                      tccl_program *program) {
  merge_own_tasks(shape, plan, program);
  /* A round must not wait for the next window of input, nor a window of output for the next round.
   */
  uint64_t share = tccl_paces_output(shape->collective)
                       ? tccl_round_up(tccl_divide_up(shape->window_bytes, ctas), TCCL_CUT_BYTES)
                       : tccl_round_down(shape->window_bytes / ctas, TCCL_CUT_BYTES);
  program->share = program->window = tccl_max(share, TCCL_CUT_BYTES);
  program->rounds = (uint32_t)tccl_divide_up(longest_task(plan), program->share * ctas);
}

void tccl_lower_accumulating(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                             uint64_t cached_bytes, tccl_program *program) {
  merge_own_tasks(shape, plan, program);
  program->share = tccl_shard_bytes(program->entries[0].bytes, ctas);
  /* With one peer, nothing is visited twice. */
  program->window = shape->ranks == 2 ? program->share : tccl_min(program->share, cached_bytes);
}

void tccl_lower_staged(const tccl_shape *shape, const tccl_plan *plan, unsigned ctas,
                       uint64_t staging_bytes, uint64_t window_limit, tccl_program *program) {
  merge_own_tasks(shape, plan, program);
  uint64_t longest = longest_task(plan);
  uint8_t last_phase = TCCL_COMBINE;
  for (size_t t = 0; t < plan->count; t++) {
    const tccl_task *task = &plan->tasks[t];
    if (task->phase < program->first_phase) program->first_phase = task->phase;
    if (task->phase > last_phase) last_phase = task->phase;
  }
  uint64_t slot_bytes = tccl_min(staging_bytes / 2 / ctas / shape->ranks, window_limit);
  uint64_t window = tccl_round_down(slot_bytes, TCCL_CUT_BYTES);
  /* All ranks must cut alike, so the window cannot depend on counts that only this one knows. */
  if (!shape->private_counts) {
    uint64_t windows = tccl_divide_up(longest, window * ctas) * ctas;
    window = tccl_round_up(tccl_divide_up(longest, windows), TCCL_CUT_BYTES);
  }
  program->share = program->window = window;
  program->rounds =
      (uint32_t)tccl_divide_up(longest, window * ctas) + last_phase - program->first_phase;
}
