/* One call on all ranks of a local group. All are checked before any starts, so ranks that differ
 * are a bad argument and no failure. */
#include <inttypes.h>
#include <semaphore.h>
#include <string.h>

#include "comm/describe.h"
#include "comm/local.h"
#include "comm/request.h"
#include "memory/registry.h"

/* What the other ranks' calls must suit. */
typedef struct claim {
  tccl_signature signature;
  tccl_blocks blocks;
  tccl_range ranges[2][TCCL_MAX_RANKS]; /* by tccl_buffer: one, or one for each block of a list */
  unsigned count;                       /* of those in use */
} claim;

static tccl_status claim_of(tccl_group *group, int device, const tccl_call *call, claim *own) {
  TCCL_TRY(tccl_group_open(group, device, NULL));
  tccl_request request;
  const tccl_member *member = tccl_member_of(group);
  TCCL_REQUIRE(!tccl_make_request(member, call, &request), "rank %u: %s", member->rank,
               tccl_last_error());
  const tccl_launch *launch = &request.launch;
  *own = (claim){launch->signature, request.blocks};
  for (unsigned b = TCCL_INPUT; b <= TCCL_OUTPUT; b++) {
    own->ranges[b][0] = tccl_range_at(launch->buffers[b], request.buffer_bytes[b]);
    for (unsigned r = 0; request.lists[b].used && r < member->ranks; r++) {
      own->ranges[b][r] = tccl_range_at(launch->buffers[b] + request.lists[b].offsets[r],
                                        tccl_blocks_of(&request.shape, b)[r]);
    }
  }
  own->count =
      request.lists[TCCL_INPUT].used || request.lists[TCCL_OUTPUT].used ? member->ranks : 1;
  return TCCL_OK;
}

static bool writes_into(const claim *writer, const claim *other) {
  bool found = false;
  for (unsigned w = 0; w < writer->count; w++) {
    for (unsigned r = 0; r < 2 * other->count; r++) {
      found |= tccl_overlap(writer->ranges[TCCL_OUTPUT][w], other->ranges[r % 2][r / 2]);
    }
  }
  return found;
}

static tccl_status check_pair(const claim *claims, unsigned a, unsigned b) {
  if (memcmp(&claims[a].signature, &claims[b].signature, sizeof(tccl_signature)) != 0) {
    tccl_text both = {""};
    tccl_describe_signature(&claims[b].signature, &both);
    tccl_append(&both, ", but rank %u has ", a);
    tccl_describe_signature(&claims[a].signature, &both);
    return tccl_error(TCCL_BAD_ARGUMENT, "rank %u has %s", b, both.chars);
  }
  uint64_t sent = claims[a].blocks.send_bytes[b];
  uint64_t expected = claims[b].blocks.receive_bytes[a];
  TCCL_REQUIRE(sent == expected,
               "rank %u sends %" PRIu64 " bytes to rank %u, which expects %" PRIu64, a, sent, b,
               expected);
  TCCL_REQUIRE(!writes_into(&claims[a], &claims[b]),
               "the output of rank %u must not overlap a buffer of rank %u", a, b);
  return TCCL_OK;
}

static tccl_status check_calls(const tccl_local_group *local, const tccl_call *calls) {
  claim claims[TCCL_MAX_RANKS] = {0};
  for (unsigned rank = 0; rank < local->count; rank++) {
    TCCL_TRY(claim_of(local->ranks[rank], local->devices[rank], &calls[rank], &claims[rank]));
  }
  for (unsigned a = 0; a < local->count; a++) {
    TCCL_FOR_RANKS(b, tccl_all_ranks(local->count) & ~tccl_rank_bit(a))
      TCCL_TRY(check_pair(claims, a, b));
  }
  return TCCL_OK;
}

static void count_end(void *ended, const char *error) {
  (void)error; /* the group keeps it */
  sem_post(ended);
}

/* The caller's thread runs rank 0, which can be interrupted. Its failure ends the others. */
static tccl_status run_on_host(const tccl_local_group *local, const tccl_call *calls) {
  sem_t ended;
  sem_init(&ended, 0, 0);
  const tccl_completion completion = {&ended, count_end};
  unsigned running = 0;
  for (unsigned rank = 1; rank < local->count; rank++) {
    running += tccl_host_call(local->ranks[rank], &calls[rank], &completion) == TCCL_OK;
  }
  tccl_status status = tccl_host_call(local->ranks[0], &calls[0], NULL);
  while (running) running -= !sem_wait(&ended);
  sem_destroy(&ended);
  for (unsigned rank = 1; !status && rank < local->count; rank++) {
    status = tccl_group_check(local->ranks[rank]);
  }
  return status;
}

static tccl_status check_streams(const tccl_local_group *local, void *const *streams) {
  bool captured[TCCL_MAX_RANKS];
  TCCL_REQUIRE(streams, "streams is NULL, but must hold one for each rank");
  for (unsigned b = 0; b < local->count; b++) {
    for (unsigned a = 0; a < b; a++) {
      TCCL_REQUIRE(local->devices[a] != local->devices[b] ||
                       (streams[a] != streams[b] && streams[a] && streams[b]),
                   "ranks %u and %u share a GPU, so each needs its own stream, and not the default",
                   a, b);
    }
    tccl_engine *engine = tccl_engine_of(local->ranks[b], TCCL_CUDA_ENGINE);
    TCCL_TRY(engine->ops->is_capturing(engine, streams[b], &captured[b]));
    TCCL_REQUIRE(captured[b] == captured[0],
                 "of the streams of ranks 0 and %u, only one is being captured", b);
  }
  return TCCL_OK;
}

static tccl_status run_on_gpus(const tccl_local_group *local, const tccl_call *calls,
                               void *const *streams) {
  TCCL_TRY(check_streams(local, streams));
  for (unsigned rank = 0; rank < local->count; rank++) {
    if (!tccl_cuda_call(local->ranks[rank], &calls[rank], streams[rank])) continue;
    /* Earlier ranks have started, so no error leaves the group as it was. */
    return tccl_spread_failure(tccl_failure_of(local->ranks[rank]), TCCL_FAILED);
  }
  return TCCL_OK;
}

static tccl_status run(tccl_local_group *local, const tccl_call *calls, void *const *streams) {
  TCCL_TRY(check_calls(local, calls));
  pthread_mutex_lock(&local->call_lock);
  bool host = local->devices[0] == TCCL_HOST;
  tccl_status status = host ? run_on_host(local, calls) : run_on_gpus(local, calls, streams);
  pthread_mutex_unlock(&local->call_lock);
  return status;
}

tccl_status tccl_local_call(tccl_local_group *local, const tccl_call *calls, void *const *streams) {
  tccl_status status = run(local, calls, streams);
  /* The caller has the failure now, though some ranks have yet to hear of it. */
  for (unsigned rank = 0; status == TCCL_FAILED && rank < local->count; rank++) {
    tccl_failure_of(local->ranks[rank])->collected = true;
  }
  return status;
}
