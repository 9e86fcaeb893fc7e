/* Enqueueing collectives and messages. Nothing here waits for a peer, allocates, or calls the
 * kernel of the operating system, once a buffer is known. */
#include <nvtx3/nvToolsExt.h>

#include "group/bulletin.h"
#include "group/cuda/cuda.h"
#include "group/cuda/side.h"
#include "group/describe.h"
#include "group/failure.h"
#include "group/ledger.h"
#include "group/side.h"
#include "kernels/kernels.h"
#include "memory/cuda/context.h"

enum {
  /* From here a second launch costs about a hundredth of the call. */
  GATED_BYTES = 64 << 20,
  /* With this many messages on every channel, a batch is full. */
  MESSAGES_PER_CHANNEL = TCCL_MAX_BATCH / (2 * TCCL_MAX_RANKS),
};

static void begin_range(const char *name, uint64_t bytes) {
  nvtxRangePushEx(&(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                           .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                           .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                           .payload.ullValue = bytes,
                                           .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                           .message.ascii = name});
}

static bool needs_gate(const tccl_cuda *cuda, const tccl_launch *launch) {
  const tccl_group *group = cuda->side->group;
  if (group->options.gate != TCCL_GATE_AUTO) return group->options.gate == TCCL_GATE_ALWAYS;
  if (launch->signature.ctas == 1 || group->ranks == 1) return false;
  return launch->counted_bytes >= GATED_BYTES ||
         tccl_cuda_demand > cuda->cards[group->rank].gpu.sms;
}

static tccl_status enqueue(tccl_cuda *cuda, tccl_request *request, cudaStream_t stream) {
  tccl_order *order = &cuda->collectives;
  unsigned long long capture = 0;
  TCCL_TRY(tccl_capture_of(stream, &capture));
  TCCL_TRY(tccl_order_before(order, stream, capture));
  if (capture) cuda->captured = true;
  if (!capture) cuda->side->ledger.collectives++;
  uint32_t place =
      capture ? TCCL_CAPTURED | ++order->captured_calls : tccl_side_next_eager_place(cuda->side);
  const tccl_schedule *schedule = tccl_side_prepare(cuda->side, request, place);
  request->launch.gated = needs_gate(cuda, &request->launch);
  TCCL_TRY(tccl_hopper_run(&request->launch, &request->blocks, &request->extras, schedule, stream));
  return tccl_order_after(order, stream, capture);
}

tccl_status tccl_cuda_call(tccl_group *group, const tccl_call *call, void *stream) {
#define RANGE_NAME(NAME, name) "tccl:" #name,
  static const char *const range_names[] = {TCCL_COLLECTIVES(RANGE_NAME)};
  tccl_request request;
  TCCL_TRY(tccl_side_ready(&group->sides[TCCL_CUDA_SIDE]));
  TCCL_TRY(tccl_make_request(group, call, &request));
  begin_range(range_names[call->collective], request.launch.counted_bytes);
  pthread_mutex_lock(&group->cuda->launch_lock);
  tccl_status status = enqueue(group->cuda, &request, stream);
  pthread_mutex_unlock(&group->cuda->launch_lock);
  nvtxRangePop();
  return tccl_spread_failure(group, status);
}

static tccl_status take_place(tccl_cuda *cuda, cudaStream_t stream) {
  unsigned long long capture = 0;
  TCCL_TRY(tccl_capture_of(stream, &capture));
  TCCL_TRY(tccl_order_before(&cuda->collectives, stream, capture));
  return tccl_order_after(&cuda->collectives, stream, capture);
}

tccl_status tccl_cuda_order(tccl_group *group, void *stream) {
  TCCL_TRY(tccl_require_own(group));
  if (group->cuda_device == TCCL_HOST) return TCCL_OK;
  pthread_mutex_lock(&group->cuda->launch_lock);
  tccl_status status = take_place(group->cuda, stream);
  pthread_mutex_unlock(&group->cuda->launch_lock);
  return tccl_spread_failure(group, status);
}

/* A batch's channels are those of the messages that have none before them. */
static tccl_status enqueue_batch(tccl_cuda *cuda, const tccl_batch *batch, cudaStream_t stream,
                                 unsigned long long capture) {
  tccl_order *orders[2 * TCCL_MAX_RANKS];
  unsigned count = 0;
  for (unsigned m = 0; m < batch->count; m++) {
    const tccl_batch_message *message = &batch->messages[m];
    if (message->after < 0) orders[count++] = &cuda->channels[message->send][message->peer];
  }
  tccl_site site = tccl_side_site(cuda->side);
  for (unsigned c = 0; c < count; c++) TCCL_TRY(tccl_order_before(orders[c], stream, capture));
  TCCL_TRY(tccl_hopper_exchange(&site, batch, stream));
  for (unsigned c = 0; c < count; c++) TCCL_TRY(tccl_order_after(orders[c], stream, capture));
  return TCCL_OK;
}

/* Takes the messages that are numbers `first` to below `end` on their channels. */
static void fill_batch(const tccl_message *messages, size_t count, size_t first, size_t end,
                       tccl_batch *batch) {
  struct {
    size_t seen;
    int16_t taken; /* one more than the index of the last */
  } channels[2][TCCL_MAX_RANKS] = {0};
  batch->count = 0;
  for (size_t m = 0; m < count; m++) {
    const tccl_message *message = &messages[m];
    size_t number = channels[message->send][message->peer].seen++;
    if (number < first || number >= end) continue;
    int16_t *taken = &channels[message->send][message->peer].taken;
    batch->messages[batch->count++] =
        (tccl_batch_message){message->buffer, message->bytes, message->send, (uint8_t)message->peer,
                             (int16_t)(*taken - 1)};
    *taken = (int16_t)batch->count;
  }
}

/* Too many for one launch are cut by their numbers on their channels. Both ends of a channel count
 * alike, so no launch waits for a later one. */
static tccl_status enqueue_messages(tccl_cuda *cuda, const tccl_message *messages, size_t count,
                                    cudaStream_t stream) {
  unsigned long long capture = 0;
  TCCL_TRY(tccl_capture_of(stream, &capture));
  if (capture) cuda->captured = cuda->side->ledger.captured_messages = true;
  for (size_t m = 0; m < count && !capture; m++) tccl_count_message(cuda->side, &messages[m]);
  size_t step = count <= TCCL_MAX_BATCH ? count : MESSAGES_PER_CHANNEL;
  tccl_batch batch;
  for (size_t first = 0, left = count; left; first += step, left -= batch.count) {
    fill_batch(messages, count, first, first + step, &batch);
    TCCL_TRY(enqueue_batch(cuda, &batch, stream, capture));
  }
  return TCCL_OK;
}

tccl_status tccl_cuda_exchange(tccl_group *group, const tccl_message *messages, size_t count,
                               void *stream) {
  int device = group->cuda_device;
  if (device == TCCL_HOST) return tccl_side_ready(&group->sides[TCCL_CUDA_SIDE]);
  TCCL_TRY(tccl_check_messages(group, device, messages, count));
  tccl_note_call(group);
  for (size_t m = 0; m < count; m++) {
    TCCL_TRY(tccl_group_connect(group, messages[m].peer, device, stream));
  }
  uint64_t bytes = 0;
  for (size_t m = 0; m < count; m++) {
    if (messages[m].send) group->sent_to |= tccl_rank_bit((unsigned)messages[m].peer);
    tccl_remember(group, (tccl_record){device, true, .message = messages[m]});
    bytes += messages[m].bytes;
  }
  const char *name = "tccl:exchange";
  if (count == 1) name = messages->send ? "tccl:send" : "tccl:recv";
  begin_range(name, bytes);
  pthread_mutex_lock(&group->cuda->launch_lock);
  tccl_status status = enqueue_messages(group->cuda, messages, count, stream);
  pthread_mutex_unlock(&group->cuda->launch_lock);
  nvtxRangePop();
  return tccl_spread_failure(group, status);
}

/* A launch into a full queue holds the lock until earlier kernels end. */
static bool orders_idle(tccl_cuda *cuda, bool with_messages) {
  if (pthread_mutex_trylock(&cuda->launch_lock)) return false;
  bool idle = tccl_order_idle(&cuda->collectives);
  for (unsigned c = 0; with_messages && c < 2 * TCCL_MAX_RANKS; c++) {
    idle = idle && tccl_order_idle(&cuda->channels[c % 2][c / 2]);
  }
  pthread_mutex_unlock(&cuda->launch_lock);
  return idle;
}

bool tccl_cuda_idle(tccl_group *group, bool with_messages) {
  tccl_cuda_visit visit;
  if (group->cuda_device == TCCL_HOST || tccl_cuda_enter(group->cuda_device, &visit)) return true;
  bool idle = orders_idle(group->cuda, with_messages);
  tccl_cuda_leave(&visit, TCCL_OK);
  return idle;
}

/* Ranks of one process share CUDA's queues, so a waiting kernel could hold up a peer's copy. */
static tccl_status await_local_ranks(tccl_group *group) {
  if (!group->local) return TCCL_OK;
  tccl_text name = {""};
  tccl_append(&name, "ready/%u", group->cuda->meetings++);
  return tccl_exchange_records(&(tccl_step){.group = group, .name = name.chars}, TCCL_OK);
}

static tccl_status run_on_new_stream(tccl_group *group, const tccl_request *request,
                                     const tccl_schedule *schedule) {
  const char *action = "running the pair test";
  cudaStream_t stream = NULL;
  TCCL_TRY(tccl_cuda_checked(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), action));
  tccl_status status = await_local_ranks(group);
  if (!status) {
    status =
        tccl_hopper_run(&request->launch, &request->blocks, &request->extras, schedule, stream);
  }
  tccl_host_wait wait = {.group = group};
  cudaError_t error = cudaSuccess;
  while ((error = cudaStreamQuery(stream)) == cudaErrorNotReady) tccl_doze(&wait);
  (void)cudaStreamDestroy(stream);
  TCCL_TRY(status);
  TCCL_TRY(tccl_cuda_checked(error, action));
  return tccl_wait_status(&wait);
}

tccl_status tccl_cuda_run_blocking(tccl_side *side, const tccl_request *request,
                                   const tccl_schedule *schedule) {
  tccl_cuda_visit visit;
  TCCL_TRY(tccl_cuda_enter(side->device, &visit));
  return tccl_cuda_leave(&visit, run_on_new_stream(side->group, request, schedule));
}
