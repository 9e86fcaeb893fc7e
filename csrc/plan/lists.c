#include "plan/lists.h"

/* No region crosses the end of its block. */
static void move_region(const tccl_shape *shape, const tccl_list *lists, tccl_region *region) {
  tccl_buffer buffer = (tccl_buffer)region->buffer;
  if (region->rank != shape->rank || buffer > TCCL_OUTPUT || !lists[buffer].used) return;
  const uint64_t *blocks = tccl_blocks_of(shape, buffer);
  uint64_t within = region->offset;
  unsigned block = 0;
  while (within >= blocks[block]) within -= blocks[block++];
  *region = tccl_region_at(shape->rank, buffer, lists[buffer].offsets[block] + within);
}

static void move_regions(const tccl_shape *shape, const tccl_list *lists, tccl_program *program) {
  for (unsigned e = 0; e < program->entry_count; e++) {
    const tccl_entry *entry = &program->entries[e];
    for (unsigned r = 0; r < entry->sources + entry->destinations; r++) {
      move_region(shape, lists, &program->regions[entry->first_region + r]);
    }
  }
}

static void move_pulled_blocks(const tccl_shape *shape, const tccl_list *lists,
                               tccl_pull_program *program) {
  for (unsigned buffer = TCCL_INPUT; buffer <= TCCL_OUTPUT; buffer++) {
    for (unsigned block = 0; lists[buffer].used && block < shape->ranks; block++) {
      program->offsets[buffer][block] = lists[buffer].offsets[block];
      program->skews[buffer] |= (uint8_t)lists[buffer].offsets[block];
    }
  }
}

void tccl_schedule_lists(const tccl_shape *shape, const tccl_list *lists, tccl_schedule *schedule) {
  if (schedule->algorithm == TCCL_ALGORITHM_PULL) move_pulled_blocks(shape, lists, &schedule->pull);
  for (unsigned p = 0; p < tccl_row_of(schedule->algorithm)->programs; p++) {
    move_regions(shape, lists, &schedule->programs[p]);
  }
  if (tccl_is_ll(schedule->algorithm)) {
    tccl_pack_ll(&schedule->programs[TCCL_OWN_PROGRAM], &schedule->ll);
  }
}
