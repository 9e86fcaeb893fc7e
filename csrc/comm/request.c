#include "comm/request.h"

#include <inttypes.h>
#include <math.h>

#include "comm/buffers.h"
#include "comm/extras.h"

/* Offsets have TCCL_OFFSET_BITS, and sums over the ranks must fit them. */
#define MAX_BLOCK_BYTES (1ULL << 43)

static tccl_status check_reduction(const tccl_call *call) {
  const tccl_dtype_traits *dtype = tccl_dtype_of(call->dtype);
  TCCL_REQUIRE((unsigned)call->op < TCCL_OP_COUNT, "op is %d, which is no tccl_op", (int)call->op);
  TCCL_REQUIRE(tccl_can_reduce(call->dtype, call->op), "op %s is not defined for dtype %s",
               tccl_op_name(call->op), dtype->name);
  bool scales_integers = call->op == TCCL_PREMUL_SUM && dtype->kind == TCCL_KIND_INTEGER;
  TCCL_REQUIRE(!scales_integers || call->factor_at ||
                   (fabs(call->factor) < 0x1p63 && call->factor == trunc(call->factor)),
               "op PREMUL_SUM has the factor %g, but for dtype %s it must be a whole number",
               call->factor, dtype->name);
  return TCCL_OK;
}

static tccl_status check_kind(const tccl_member *member, const tccl_call *call) {
  TCCL_TRY(tccl_require_unused("call", call->reserved, sizeof call->reserved));
  uint64_t unknown_flags = call->flags & ~(uint64_t)(TCCL_CALL_ALONE | TCCL_CALL_WIDEN);
  TCCL_TRY(tccl_require_unused("call", &unknown_flags, sizeof unknown_flags));
  TCCL_REQUIRE((unsigned)call->collective < TCCL_COLLECTIVE_COUNT,
               "collective is %d, which is no tccl_collective", (int)call->collective);
  TCCL_REQUIRE((unsigned)call->dtype < TCCL_DTYPE_COUNT, "dtype is %d, which is no tccl_dtype",
               (int)call->dtype);
  TCCL_REQUIRE(!tccl_has_root(call->collective) || (unsigned)call->root < member->ranks,
               "root is %d, but must be a rank from 0 to %u", call->root, member->ranks - 1);
  bool can_widen = call->collective == TCCL_REDUCE_SCATTER && !call->pacing &&
                   (call->dtype == TCCL_BFLOAT16 || call->dtype == TCCL_FLOAT16);
  TCCL_REQUIRE(can_widen || !(call->flags & TCCL_CALL_WIDEN),
               "TCCL_CALL_WIDEN goes with a reduce_scatter of bfloat16 or float16 without pacing");
  const tccl_collective_traits *traits = tccl_collective_of(call->collective);
  const tccl_lists *lists = call->lists;
  TCCL_REQUIRE(!lists || (!call->pacing && (!lists->inputs || traits->input == TCCL_ALL_BLOCKS) &&
                          (!lists->outputs || traits->output == TCCL_ALL_BLOCKS)),
               "a list stands for a buffer of all ranks' blocks, in a call without pacing");
  bool private_counts = call->collective == TCCL_ALL_TO_ALL && call->counts;
  TCCL_REQUIRE(private_counts == (call->send_counts != NULL),
               "send_counts goes with the counts of an all_to_all, and with nothing else");
  return traits->reduces ? check_reduction(call) : TCCL_OK;
}

static tccl_status to_bytes(const tccl_call *call, uint64_t count, uint64_t *bytes) {
  uint64_t element_bytes = tccl_dtype_of(call->dtype)->bytes;
  TCCL_REQUIRE(count < MAX_BLOCK_BYTES && count * element_bytes < MAX_BLOCK_BYTES,
               "a count is %" PRIu64 ", but must make less than 8 TiB", count);
  *bytes = count * element_bytes;
  return TCCL_OK;
}

static uint8_t accumulation_of(const tccl_member *member, const tccl_call *call) {
  if (call->flags & TCCL_CALL_WIDEN) return TCCL_NEVER_ACCUMULATE;
  if (member->options.reduction == TCCL_REDUCTION_TMA) {
    return tccl_can_accumulate(call->dtype, call->op) ? TCCL_DO_ACCUMULATE : TCCL_NEVER_ACCUMULATE;
  }
  bool may = member->options.reduction == TCCL_REDUCTION_AUTO &&
             tccl_accumulates_exactly(call->dtype, call->op, member->ranks);
  return may ? TCCL_MAY_ACCUMULATE : TCCL_NEVER_ACCUMULATE;
}

static tccl_status measure(const tccl_member *member, const tccl_call *call, tccl_shape *shape) {
  const tccl_collective_traits *traits = tccl_collective_of(call->collective);
  bool rooted = tccl_has_root(call->collective);
  bool widens = call->flags & TCCL_CALL_WIDEN;
  bool changes_one_term = call->op == TCCL_PREMUL_SUM || widens;
  *shape = (tccl_shape){.collective = (uint8_t)call->collective,
                        .ranks = (uint8_t)member->ranks,
                        .rank = (uint8_t)member->rank,
                        .root = (uint8_t)(rooted ? call->root : 0),
                        .reduces = traits->reduces && (member->ranks > 1 || changes_one_term),
                        .form = widens ? TCCL_WIDENING : 0,
                        .private_counts = call->send_counts != NULL,
                        .accumulation = traits->reduces && !rooted ? accumulation_of(member, call)
                                                                   : TCCL_NEVER_ACCUMULATE};
  shape->common_sum = shape->reduces &&
                      tccl_is_common_sum(tccl_arithmetic_of(call->dtype, call->op), member->ranks);
  shape->alone = call->flags & TCCL_CALL_ALONE;
  if (traits->input == TCCL_NOTHING) return TCCL_OK;
  if (traits->input == TCCL_WHOLE) return to_bytes(call, call->count, &shape->bytes);
  for (unsigned r = 0; r < member->ranks; r++) {
    TCCL_TRY(to_bytes(call, call->counts ? call->counts[r] : call->count, &shape->blocks[r]));
    if (call->collective != TCCL_ALL_TO_ALL) continue;
    TCCL_TRY(to_bytes(call, call->send_counts ? call->send_counts[r] : call->count,
                      &shape->send_blocks[r]));
  }
  TCCL_REQUIRE(
      !shape->private_counts || shape->blocks[member->rank] == shape->send_blocks[member->rank],
      "the split sizes have rank %u send itself %" PRIu64 " bytes but receive %" PRIu64
      "; they must be equal",
      member->rank, shape->send_blocks[member->rank], shape->blocks[member->rank]);
  return TCCL_OK;
}

bool tccl_buffers_overlap(const tccl_member *member, const tccl_call *call) {
  tccl_shape shape;
  if (member->ranks > TCCL_MAX_RANKS || check_kind(member, call) || measure(member, call, &shape)) {
    return false;
  }
  return tccl_buffers_collide(&shape, call);
}

static tccl_signature signature_of(const tccl_shape *shape, const tccl_call *call) {
  const tccl_collective_traits *traits = tccl_collective_of(call->collective);
  tccl_signature signature = {.collective = shape->collective, .root = shape->root};
  if (traits->input == TCCL_NOTHING) return signature;
  if (shape->form) signature.form = shape->form;
  signature.dtype = (uint8_t)call->dtype;
  signature.op = (uint8_t)(traits->reduces ? call->op : TCCL_SUM);
  if (shape->private_counts) {
    signature.blocks_hash = 1;
    return signature;
  }
  uint64_t bytes = shape->bytes + shape->blocks[0];
  for (unsigned r = 1; r < shape->ranks && !signature.blocks_hash; r++) {
    if (shape->blocks[r] == shape->blocks[0]) continue;
    bytes = tccl_block_offset(shape->blocks, shape->ranks);
    signature.blocks_hash = (uint32_t)tccl_hash(shape->blocks, shape->ranks) | 1;
  }
  signature.count = bytes / tccl_dtype_of(call->dtype)->bytes;
  return signature;
}

tccl_status tccl_make_request(const tccl_member *member, const tccl_call *call,
                              tccl_request *request) {
  tccl_shape *shape = &request->shape;
  TCCL_TRY(check_kind(member, call));
  TCCL_TRY(measure(member, call, shape));
  tccl_signature signature = signature_of(shape, call);
  bool scales = signature.op == TCCL_PREMUL_SUM;
  request->launch = (tccl_launch){.signature = signature,
                                  .arithmetic = tccl_arithmetic_of(signature.dtype, signature.op),
                                  .factor = scales ? call->factor : 0,
                                  .factor_at = scales ? call->factor_at : NULL};
  TCCL_TRY(tccl_add_buffers(call, request));
  TCCL_TRY(tccl_add_extras(member, call, request));
  request->blocks = (tccl_blocks){0};
  for (unsigned r = 0; shape->private_counts && r < shape->ranks; r++) {
    bool listed = request->lists[TCCL_INPUT].used;
    request->blocks.send_offsets[r] = listed ? 0 : tccl_block_offset(shape->send_blocks, r);
    request->blocks.send_bytes[r] = shape->send_blocks[r];
    request->blocks.receive_bytes[r] = shape->blocks[r];
  }
  return TCCL_OK;
}
