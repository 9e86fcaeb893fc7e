/* One planner for each collective: which inputs make which output. */
#include "plan/plan.h"

static void add_copy(tccl_plan *plan, unsigned from, uint64_t input_offset, unsigned to,
                     uint64_t output_offset, uint64_t bytes) {
  tccl_plan_add(plan,
                tccl_copy_task(to, TCCL_COMBINE, tccl_region_at(from, TCCL_INPUT, input_offset),
                               tccl_region_at(to, TCCL_OUTPUT, output_offset), bytes));
}

static void add_reduction(const tccl_shape *shape, tccl_plan *plan, uint64_t input_offset,
                          unsigned to, uint64_t bytes) {
  tccl_task task = {.rank = (uint8_t)to,
                    .operation = shape->reduces ? TCCL_REDUCE_IN_ORDER : TCCL_COPY,
                    .phase = TCCL_COMBINE,
                    .source_count = shape->ranks,
                    .bytes = bytes,
                    .destination = tccl_region_at(to, TCCL_OUTPUT, 0)};
  for (unsigned from = 0; from < shape->ranks; from++) {
    task.sources[from] = tccl_region_at(from, TCCL_INPUT, input_offset);
  }
  tccl_plan_add(plan, task);
}

static tccl_executor plan_barrier(const tccl_shape *shape, tccl_plan *plan) {
  (void)shape, (void)plan; /* every call is a handshake of all ranks */
  return TCCL_BY_DESTINATION;
}

static tccl_executor plan_all_reduce(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) add_reduction(shape, plan, 0, to, shape->bytes);
  return TCCL_BY_SHARDS;
}

static tccl_executor plan_reduce(const tccl_shape *shape, tccl_plan *plan) {
  add_reduction(shape, plan, 0, shape->root, shape->bytes);
  return TCCL_BY_SHARDS;
}

static tccl_executor plan_broadcast(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) {
    add_copy(plan, shape->root, 0, to, 0, shape->bytes);
  }
  return TCCL_BY_SHARDS;
}

static tccl_executor plan_reduce_scatter(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) {
    add_reduction(shape, plan, tccl_block_offset(shape->blocks, to), to, shape->blocks[to]);
  }
  return TCCL_BY_DESTINATION;
}

static void add_gather(const tccl_shape *shape, tccl_plan *plan, unsigned to) {
  uint64_t offset = 0;
  for (unsigned from = 0; from < shape->ranks; offset += shape->blocks[from++]) {
    add_copy(plan, from, 0, to, offset, shape->blocks[from]);
  }
}

static tccl_executor plan_all_gather(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) add_gather(shape, plan, to);
  return TCCL_BY_SOURCE;
}

static tccl_executor plan_gather(const tccl_shape *shape, tccl_plan *plan) {
  add_gather(shape, plan, shape->root);
  return TCCL_BY_SOURCE;
}

static tccl_executor plan_scatter(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) {
    add_copy(plan, shape->root, tccl_block_offset(shape->blocks, to), to, 0, shape->blocks[to]);
  }
  return TCCL_BY_DESTINATION;
}

static tccl_executor plan_all_to_all(const tccl_shape *shape, tccl_plan *plan) {
  for (unsigned to = 0; to < shape->ranks; to++) {
    for (unsigned from = 0; from < shape->ranks; from++) {
      bool knows_sender = !shape->private_counts || from == shape->rank;
      bool knows_receiver = !shape->private_counts || to == shape->rank;
      if (!knows_sender && !knows_receiver) continue;
      add_copy(plan, from, knows_sender ? tccl_block_offset(shape->send_blocks, to) : 0, to,
               knows_receiver ? tccl_block_offset(shape->blocks, from) : 0,
               knows_receiver ? shape->blocks[from] : shape->send_blocks[to]);
    }
  }
  return TCCL_BY_DESTINATION;
}

tccl_executor tccl_plan_definition(const tccl_shape *shape, tccl_plan *plan) {
#define PLANNER(NAME, name) plan_##name,
  static tccl_executor (*const planners[])(const tccl_shape *,
                                           tccl_plan *) = {TCCL_COLLECTIVES(PLANNER)};
  plan->count = 0;
  return planners[shape->collective](shape, plan);
}
