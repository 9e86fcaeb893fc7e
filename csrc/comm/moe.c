/* The C API's calls of a mixture of experts: each is checked, laid out in the staging, and goes to
 * the group's engine. */
#include <inttypes.h>

#include "comm/group.h"
#include "memory/registry.h"

/* A batch's words are counted in 32 bits, and a signature holds the scales' bytes. */
enum { MAX_ROW_BYTES = 4 << 20, MAX_SCALE_BYTES = 512 << 10 };

/* Rows of up to 16 KiB are copied in one chunk. A sum divides a stage among its terms, and
 * pays more for each chunk than for its bytes. */
enum { COPY_STAGES = 12, SUM_STAGES = 3 };

static tccl_status check_range(const char *name, uint64_t value, uint64_t least, uint64_t most) {
  TCCL_REQUIRE(least <= value && value <= most,
               "%s is %" PRId64 ", but must be from %" PRIu64 " to %" PRIu64, name, (int64_t)value,
               least, most);
  return TCCL_OK;
}

static tccl_status read_routing(const tccl_member *member, const tccl_moe_call *call,
                                tccl_moe_job *job) {
  TCCL_TRY(check_range("experts", (uint64_t)call->experts, 1, TCCL_MOE_MAX_EXPERTS));
  TCCL_REQUIRE((unsigned)call->experts % member->ranks == 0,
               "experts is %d, but must be a multiple of the %u ranks", call->experts,
               member->ranks);
  TCCL_REQUIRE(call->id_dtype == TCCL_INT32 || call->id_dtype == TCCL_INT64,
               "id_dtype must be int32 or int64");
  job->expert_ids = call->expert_ids;
  job->wide_ids = call->id_dtype == TCCL_INT64;
  job->counts = call->counts;
  job->experts = (uint32_t)call->experts;
  job->local_experts = job->experts / member->ranks;
  return TCCL_OK;
}

static tccl_status read_rows(const tccl_moe_call *call, tccl_moe_job *job) {
  TCCL_REQUIRE((unsigned)call->dtype < TCCL_DTYPE_COUNT, "dtype is %d, which is no tccl_dtype",
               (int)call->dtype);
  const tccl_dtype_traits *dtype = tccl_dtype_of(call->dtype);
  TCCL_TRY(check_range("rows", call->rows, 0, TCCL_MOE_MAX_ROWS));
  TCCL_TRY(check_range("width", call->width, 1, MAX_ROW_BYTES / dtype->bytes));
  job->row_bytes = (uint32_t)(call->width * dtype->bytes);
  if (call->step == TCCL_MOE_COMBINE) {
    TCCL_REQUIRE(tccl_is_common_sum(tccl_arithmetic_of(call->dtype, TCCL_SUM), 1),
                 "dtype is %s, but a combine takes bfloat16, float16 or float32", dtype->name);
    job->weights = call->weights;
    return TCCL_OK;
  }
  TCCL_TRY(check_range("scale_bytes", call->scale_bytes, 0, MAX_SCALE_BYTES));
  job->scales = call->scales;
  job->row_scales = call->row_scales;
  job->scale_bytes = (uint32_t)call->scale_bytes;
  return TCCL_OK;
}

/* What the step does not use stays zero. */
static tccl_status read_job(const tccl_member *member, const tccl_moe_call *call,
                            tccl_moe_job *job) {
  TCCL_TRY(tccl_require_unused("call", call->reserved, sizeof call->reserved));
  TCCL_REQUIRE((unsigned)call->step < TCCL_MOE_STEP_COUNT, "step is %d, which is no tccl_moe_step",
               (int)call->step);
  TCCL_TRY(check_range("top_k", (uint64_t)call->top_k, 1, TCCL_MOE_MAX_TOP_K));
  TCCL_TRY(check_range("tokens", call->tokens, 0, (TCCL_MOE_MAX_ROWS - 1) / (unsigned)call->top_k));
  job->places = call->places;
  job->tokens = (uint32_t)call->tokens;
  job->top_k = (uint32_t)call->top_k;
  if (tccl_moe_routes(call->step)) TCCL_TRY(read_routing(member, call, job));
  return call->step == TCCL_MOE_ROUTE ? TCCL_OK : read_rows(call, job);
}

static tccl_status check_buffers(const tccl_moe_call *call, const tccl_request *request,
                                 uint64_t output_bytes) {
  const tccl_moe_job *job = &request->extras.moe;
  uint64_t choices = call->tokens * job->top_k;
  size_t element_bytes = job->row_bytes ? tccl_dtype_of(call->dtype)->bytes : 1;
  size_t id_bytes = job->wide_ids ? sizeof(int64_t) : sizeof(int32_t);
  const struct {
    const char *name;
    tccl_range range;
    size_t alignment;
    bool written;
  } buffers[] = {
      {"input", tccl_range_at(call->input, request->launch.input_bytes), element_bytes, false},
      {"output", tccl_range_at(call->output, output_bytes), element_bytes, true},
      {"expert_ids", tccl_range_at(job->expert_ids, job->experts ? choices * id_bytes : 0),
       id_bytes, false},
      {"places", tccl_range_at(job->places, choices * sizeof(int32_t)), sizeof(int32_t),
       job->experts != 0},
      {"counts", tccl_range_at(job->counts, job->local_experts * sizeof(int32_t)), sizeof(int32_t),
       true},
      {"weights", tccl_range_at(job->weights, job->weights ? choices * sizeof(float) : 0),
       sizeof(float), false},
      {"scales", tccl_range_at(job->scales, call->tokens * job->scale_bytes), 1, false},
      {"row_scales", tccl_range_at(job->row_scales, call->rows * job->scale_bytes), 1, true}};
  for (size_t b = 0; b < sizeof buffers / sizeof *buffers; b++) {
    const char *name = buffers[b].name;
    tccl_range range = buffers[b].range;
    if (range.begin == range.end) continue;
    TCCL_REQUIRE(range.begin, "%s is NULL, but must hold %" PRIu64 " bytes", name, range.end);
    TCCL_REQUIRE(range.begin % buffers[b].alignment == 0,
                 "%s must be aligned to its elements' %zu bytes", name, buffers[b].alignment);
    for (size_t a = 0; a < b; a++) {
      bool written = buffers[a].written || buffers[b].written;
      TCCL_REQUIRE(!written || !tccl_overlap(buffers[a].range, range), "%s must not overlap %s",
                   buffers[a].name, name);
    }
  }
  return TCCL_OK;
}

/* Its three parts begin at cache lines. */
static tccl_moe_window window_of(const tccl_moe_job *job, uint64_t staged_bytes) {
  uint64_t places_bytes = job->top_k * sizeof(int32_t);
  uint64_t room = job->window_bytes - tccl_min(job->window_bytes, 2ULL * TCCL_CUT_BYTES);
  /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a token has a choice. */
  uint64_t tokens = room / (places_bytes + job->scale_bytes + staged_bytes);
  uint64_t scales = tccl_round_up(tokens * places_bytes, TCCL_CUT_BYTES);
  uint64_t rows = tccl_round_up(scales + tokens * job->scale_bytes, TCCL_CUT_BYTES);
  return (tccl_moe_window){(uint32_t)tokens, (uint32_t)scales, (uint32_t)rows};
}

/* Takes as many CTAs as can each stage a token. The ranks' tokens differ, so they have no say. */
static tccl_status lay_out(const tccl_budget *budget, bool combines, tccl_request *request) {
  tccl_moe_job *job = &request->extras.moe;
  uint64_t staged_bytes = (uint64_t)job->row_bytes * (combines ? job->top_k : 1);
  job->counts_bytes = (uint32_t)tccl_round_up(job->experts * sizeof(uint32_t), TCCL_CUT_BYTES);
  for (unsigned ctas = budget->max_ctas; ctas; ctas--) {
    job->part_bytes = (uint32_t)tccl_round_down(budget->staging_bytes / ctas, TCCL_CUT_BYTES);
    uint64_t room = job->part_bytes - tccl_min(job->part_bytes, job->counts_bytes);
    job->window_bytes = (uint32_t)tccl_round_down(room / (combines ? 1 : 2), TCCL_CUT_BYTES);
    job->direct = window_of(job, 0);
    job->staged = window_of(job, staged_bytes);
    request->launch.signature.ctas = (uint16_t)ctas;
    if (job->staged.tokens) return TCCL_OK;
  }
  return tccl_error(TCCL_BAD_ARGUMENT,
                    "a token takes %" PRIu64
                    " bytes of staging, which the option staging_bytes of "
                    "%" PRIu64 " has no room for",
                    (staged_bytes + job->scale_bytes) * (combines ? 1 : 2), budget->staging_bytes);
}

static tccl_status make_request(const tccl_member *member, const tccl_budget *budget,
                                const tccl_moe_call *call, tccl_request *request) {
  *request = (tccl_request){0};
  const tccl_moe_job *job = &request->extras.moe;
  TCCL_TRY(read_job(member, call, &request->extras.moe));
  bool combines = call->step == TCCL_MOE_COMBINE;
  bool moves = call->step != TCCL_MOE_ROUTE;
  uint64_t input_bytes = (combines ? call->rows : call->tokens) * job->row_bytes;
  uint64_t output_bytes = (combines ? call->tokens : call->rows) * job->row_bytes;
  unsigned stages = combines ? SUM_STAGES : COPY_STAGES;
  request->shape.collective = (uint8_t)(TCCL_COLLECTIVE_COUNT + (unsigned)call->step);
  request->buffer_bytes[TCCL_INPUT] = input_bytes; /* no peer touches the output */
  request->launch = (tccl_launch){
      .comm = {.stages = (uint8_t)stages, .chunk_bytes = TCCL_MOE_PIPELINE_BYTES / stages},
      .signature = {.collective = request->shape.collective,
                    .dtype = (uint8_t)(moves ? call->dtype : TCCL_BYTE),
                    .root = (uint8_t)job->top_k,
                    .count = moves ? call->width : 0,
                    .blocks_hash = job->scale_bytes << TCCL_MOE_EXPERT_BITS | job->experts},
      .buffers = {input_bytes ? (char *)call->input : NULL, output_bytes ? call->output : NULL},
      .factor = (double)(moves ? call->rows : TCCL_MOE_MAX_ROWS),
      .input_bytes = input_bytes,
      .counted_bytes = tccl_max(input_bytes, output_bytes),
      .poisoned = {{0, moves && tccl_has_nan(call->dtype) ? output_bytes : 0}}};
  TCCL_TRY(check_buffers(call, request, output_bytes));
  return lay_out(budget, combines, request);
}

static tccl_status run(tccl_group *group, tccl_engine_kind kind, const tccl_moe_call *call,
                       tccl_ordering how) {
  tccl_engine *engine = tccl_engine_of(group, kind);
  tccl_request request;
  TCCL_TRY(tccl_require_ready(group, kind));
  TCCL_TRY(make_request(tccl_member_of(group), &engine->config.budget, call, &request));
  return tccl_spread_failure(tccl_failure_of(group), engine->ops->run(engine, &request, 1, how));
}

tccl_status tccl_cuda_moe(tccl_group *group, const tccl_moe_call *call, void *stream) {
  return run(group, TCCL_CUDA_ENGINE, call, (tccl_ordering){stream});
}

tccl_status tccl_host_moe(tccl_group *group, const tccl_moe_call *call,
                          const tccl_completion *completion) {
  return run(group, TCCL_CPU_ENGINE, call, (tccl_ordering){.completion = completion});
}
