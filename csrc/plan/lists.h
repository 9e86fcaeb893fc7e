/* Schedules for a buffer whose blocks lie apart. Only its own rank's programs change. */
#pragma once

#include "plan/schedule.h"

typedef struct tccl_list {
  bool used;
  uint64_t offsets[TCCL_MAX_RANKS]; /* of the blocks, from the lowest */
} tccl_list;

/* The bytes of a buffer's blocks, if it has all ranks'. */
static inline const uint64_t *tccl_blocks_of(const tccl_shape *shape, tccl_buffer buffer) {
  bool sends = buffer == TCCL_INPUT && shape->collective == TCCL_ALL_TO_ALL;
  return sends ? shape->send_blocks : shape->blocks;
}

/* Turns the schedule of a shape into that for its `lists`, which are by tccl_buffer. */
void tccl_schedule_lists(const tccl_shape *shape, const tccl_list *lists, tccl_schedule *schedule);
