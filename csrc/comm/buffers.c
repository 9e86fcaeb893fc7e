#include "comm/buffers.h"

#include "memory/registry.h"

/* A buffer as this rank uses it: one range, or one for each block. */
typedef struct buffer {
  bool listed;
  unsigned count, own; /* of the ranges; which of them has this rank's block */
  uint64_t own_block;  /* its address */
  tccl_range ranges[TCCL_MAX_RANKS];
} buffer;

static void find_buffer(const tccl_shape *shape, const tccl_call *call, tccl_buffer which,
                        buffer *found) {
  const tccl_collective_traits *traits = tccl_collective_of(shape->collective);
  bool input = which == TCCL_INPUT;
  bool on_root = input ? traits->input_on_root : traits->output_on_root;
  tccl_extent extent = input ? traits->input : traits->output;
  *found = (buffer){.count = 1};
  if (extent == TCCL_NOTHING || (on_root && shape->rank != shape->root)) return;

  const void *address = input ? call->input : call->output;
  tccl_lists lists = call->lists ? *call->lists : (tccl_lists){0};
  const void *const *list = input ? lists.inputs : (const void *const *)lists.outputs;
  const uint64_t *blocks = tccl_blocks_of(shape, which);
  if (list) {
    *found = (buffer){true, shape->ranks, shape->rank, (uintptr_t)list[shape->rank]};
    for (unsigned r = 0; r < shape->ranks; r++)
      found->ranges[r] = tccl_range_at(list[r], blocks[r]);
  } else if (extent == TCCL_ALL_BLOCKS) {
    found->ranges[0] = tccl_range_at(address, tccl_block_offset(blocks, shape->ranks));
    found->own_block = (uintptr_t)address + tccl_block_offset(blocks, shape->rank);
  } else {
    uint64_t bytes = extent == TCCL_WHOLE ? shape->bytes : blocks[shape->rank];
    found->ranges[0] = tccl_range_at(address, shape->form & TCCL_WIDENING ? 2 * bytes : bytes);
    found->own_block = (uintptr_t)address;
  }
}

static bool is_in_place(const tccl_shape *shape, const buffer *input, const buffer *output) {
  return shape->collective != TCCL_ALL_TO_ALL && !(shape->form & TCCL_WIDENING) &&
         input->own_block == output->own_block &&
         tccl_overlap(input->ranges[input->own], output->ranges[output->own]);
}

static bool collide(const tccl_shape *shape, const buffer *input, const buffer *output) {
  bool in_place = is_in_place(shape, input, output);
  for (unsigned o = 0; o < output->count; o++) {
    for (unsigned i = 0; i < input->count; i++) {
      bool allowed = in_place && i == input->own && o == output->own;
      if (!allowed && tccl_overlap(input->ranges[i], output->ranges[o])) return true;
    }
    for (unsigned other = 0; other < o; other++) {
      if (tccl_overlap(output->ranges[other], output->ranges[o])) return true;
    }
  }
  return false;
}

bool tccl_buffers_collide(const tccl_shape *shape, const tccl_call *call) {
  buffer input;
  buffer output;
  find_buffer(shape, call, TCCL_INPUT, &input);
  find_buffer(shape, call, TCCL_OUTPUT, &output);
  return collide(shape, &input, &output);
}

static tccl_status add_buffer(const tccl_call *call, const buffer *found, tccl_buffer which,
                              tccl_request *request) {
  uint64_t lowest = found->ranges[0].begin;
  uint64_t bytes = 0;
  for (unsigned r = 0; r < found->count; r++) {
    tccl_range range = found->ranges[r];
    TCCL_TRY(tccl_check_buffer(call, which == TCCL_INPUT ? "input" : "output", range));
    if (range.begin < range.end && (!bytes || range.begin < lowest)) lowest = range.begin;
    bytes += range.end - range.begin;
  }
  request->launch.buffers[which] = (char *)(uintptr_t)lowest;
  request->buffer_bytes[which] = bytes;
  tccl_list *list = &request->lists[which];
  list->used = found->listed && bytes;
  for (unsigned r = 0; list->used && r < found->count; r++) {
    tccl_range range = found->ranges[r];
    list->offsets[r] = range.begin < range.end ? range.begin - lowest : 0;
  }
  return TCCL_OK;
}

/* An input that lies in place in the output is only sent, unless the collective reduces. */
static void mark_poisoned(const buffer *input, const buffer *output, tccl_request *request) {
  const tccl_shape *shape = &request->shape;
  uint64_t base = (uintptr_t)request->launch.buffers[TCCL_OUTPUT];
  tccl_range *poisoned = request->launch.poisoned;
  for (unsigned r = 0; r < output->count; r++) {
    tccl_range range = output->ranges[r];
    if (range.begin < range.end) poisoned[r] = (tccl_range){range.begin - base, range.end - base};
  }
  if (!shape->in_place || tccl_collective_of(shape->collective)->reduces) return;
  tccl_range kept = input->ranges[input->own];
  if (!output->listed) poisoned[1] = (tccl_range){kept.end - base, poisoned[0].end};
  poisoned[output->own].end = tccl_max(kept.begin, base) - base;
}

tccl_status tccl_add_buffers(const tccl_call *call, tccl_request *request) {
  tccl_shape *shape = &request->shape;
  tccl_launch *launch = &request->launch;
  buffer input;
  buffer output;
  find_buffer(shape, call, TCCL_INPUT, &input);
  find_buffer(shape, call, TCCL_OUTPUT, &output);
  TCCL_TRY(add_buffer(call, &input, TCCL_INPUT, request));
  TCCL_TRY(add_buffer(call, &output, TCCL_OUTPUT, request));
  TCCL_REQUIRE(!(shape->form & TCCL_WIDENING) || output.ranges[0].begin % sizeof(float) == 0,
               "a widened output must be aligned to its elements' 4 bytes");
  TCCL_REQUIRE(!collide(shape, &input, &output),
               "input and output must be disjoint or exactly in place");
  shape->in_place = is_in_place(shape, &input, &output);
  launch->input_bytes = request->buffer_bytes[TCCL_INPUT];
  launch->counted_bytes = tccl_max(launch->input_bytes, request->buffer_bytes[TCCL_OUTPUT]);
  launch->block_offset = shape->private_counts ? 0 : tccl_block_offset(shape->blocks, shape->rank);
  if (tccl_has_nan(call->dtype)) mark_poisoned(&input, &output, request);
  return TCCL_OK;
}
