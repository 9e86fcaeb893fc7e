/* The C API's collectives and messages: each is checked, and goes to the group's engine. */
#include <stdlib.h>

#include "comm/coalesce.h"
#include "comm/group.h"
#include "comm/request.h"

static tccl_status run(tccl_group *group, tccl_engine_kind kind, const tccl_call *calls,
                       size_t count, tccl_ordering how) {
  tccl_engine *engine = tccl_engine_of(group, kind);
  TCCL_TRY(tccl_require_ready(group, kind));
  if (!count) {
    if (how.completion && how.completion->done) how.completion->done(how.completion->context, NULL);
    return TCCL_OK;
  }
  tccl_request only;
  tccl_request *requests = count == 1 ? &only : calloc(count, sizeof *requests);
  if (!requests) {
    return tccl_spread_failure(tccl_failure_of(group), tccl_system_error("allocating a batch"));
  }
  tccl_status status = TCCL_OK;
  for (size_t c = 0; !status && c < count; c++) {
    /* One rank's list would keep it from coalescing what the others do. */
    status = count > 1 && calls[c].lists
                 ? tccl_error(TCCL_BAD_ARGUMENT, "lists do not go in a batch of several calls")
                 : tccl_make_request(tccl_member_of(group), &calls[c], &requests[c]);
  }
  size_t joined = status ? 0 : count;
  if (joined > 1) status = tccl_coalesce(tccl_member_of(group), requests, &joined);
  if (!status) status = engine->ops->run(engine, requests, joined, how);
  for (size_t r = 0; count > 1 && r < joined; r++) free(requests[r].extras.parts);
  if (count > 1) free(requests);
  return tccl_spread_failure(tccl_failure_of(group), status);
}

tccl_status tccl_cuda_calls(tccl_group *group, const tccl_call *calls, size_t count, void *stream) {
  return run(group, TCCL_CUDA_ENGINE, calls, count, (tccl_ordering){stream});
}

tccl_status tccl_cuda_call(tccl_group *group, const tccl_call *call, void *stream) {
  return run(group, TCCL_CUDA_ENGINE, call, 1, (tccl_ordering){stream});
}

tccl_status tccl_host_calls(tccl_group *group, const tccl_call *calls, size_t count,
                            const tccl_completion *completion) {
  return run(group, TCCL_CPU_ENGINE, calls, count, (tccl_ordering){.completion = completion});
}

tccl_status tccl_host_call(tccl_group *group, const tccl_call *call,
                           const tccl_completion *completion) {
  return tccl_host_calls(group, call, 1, completion);
}

bool tccl_call_overlaps(const tccl_group *group, const tccl_call *call) {
  return tccl_buffers_overlap(tccl_member_of(group), call);
}

tccl_status tccl_cuda_order(tccl_group *group, void *stream) {
  tccl_engine *engine = tccl_engine_of(group, TCCL_CUDA_ENGINE);
  TCCL_TRY(tccl_require_own(group));
  if (!engine->attached) return TCCL_OK;
  return tccl_spread_failure(tccl_failure_of(group),
                             engine->ops->run(engine, NULL, 0, (tccl_ordering){stream}));
}

tccl_status tccl_host_barrier(tccl_group *group, const tccl_condition *first,
                              const tccl_completion *completion) {
  tccl_engine *engine = tccl_engine_of(group, TCCL_CPU_ENGINE);
  tccl_ordering how = {NULL, completion, first};
  if (tccl_is_host_only(group))
    return run(group, TCCL_CPU_ENGINE, &(tccl_call){TCCL_BARRIER}, 1, how);
  TCCL_TRY(tccl_require_ready(group, TCCL_CPU_ENGINE));
  return tccl_spread_failure(tccl_failure_of(group), engine->ops->barrier(engine, how));
}

static tccl_status exchange(tccl_group *group, int device, const tccl_message *messages,
                            size_t count, tccl_ordering how) {
  tccl_engine *engine = tccl_engine_of(group, tccl_engine_for(device));
  for (size_t m = 0; m < count; m++) {
    tccl_remember(engine->config.history, (tccl_record){device, true, .message = messages[m]});
  }
  return tccl_spread_failure(tccl_failure_of(group),
                             engine->ops->exchange(engine, messages, count, how));
}

tccl_status tccl_cuda_exchange(tccl_group *group, const tccl_message *messages, size_t count,
                               void *stream) {
  int device = tccl_group_device(group);
  if (device == TCCL_HOST) return tccl_require_ready(group, TCCL_CUDA_ENGINE);
  TCCL_TRY(tccl_require_own(group));
  TCCL_TRY(tccl_check_messages(tccl_member_of(group), device, messages, count));
  tccl_note_call(tccl_failure_of(group));
  for (size_t m = 0; m < count; m++) {
    TCCL_TRY(tccl_group_connect(group, messages[m].peer, device, stream));
  }
  return exchange(group, device, messages, count, (tccl_ordering){stream});
}

tccl_status tccl_host_exchange(tccl_group *group, const tccl_message *messages, size_t count,
                               const tccl_completion *completion) {
  TCCL_TRY(tccl_require_ready(group, TCCL_CPU_ENGINE));
  TCCL_TRY(tccl_check_messages(tccl_member_of(group), TCCL_HOST, messages, count));
  TCCL_REQUIRE(completion && completion->done, "completion is NULL, but messages need one");
  if (count) return exchange(group, TCCL_HOST, messages, count, (tccl_ordering){NULL, completion});
  completion->done(completion->context, NULL);
  return TCCL_OK;
}
