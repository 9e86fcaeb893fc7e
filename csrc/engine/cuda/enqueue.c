/* Nothing here waits for a peer, allocates, or calls the kernel of the operating system, once a
 * buffer is known and unless a GPU runs short. */
#include "engine/cuda/enqueue.h"

#include <nvtx3/nvToolsExt.h>

#include "engine/cuda/gate.h"
#include "engine/reclaim.h"
#include "kernels/kernels.h"
#include "memory/cuda/context.h"

/* With this many messages on every channel, a batch is full. */
enum { MESSAGES_PER_CHANNEL = TCCL_MAX_BATCH / (2 * TCCL_MAX_RANKS) };

static void begin_range(const char *name, uint64_t bytes) {
  nvtxRangePushEx(&(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                           .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                           .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                           .payload.ullValue = bytes,
                                           .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                           .message.ascii = name});
}

static tccl_status launch_call(tccl_cuda *cuda, tccl_request *request, cudaStream_t stream,
                               bool captured) {
#define RANGE_NAME(NAME, name) "tccl:" #name,
  static const char *const range_names[] = {TCCL_COLLECTIVES(RANGE_NAME)
                                                TCCL_MOE_STEPS(RANGE_NAME)};
  if (captured) cuda->base.captured = true;
  if (!captured) cuda->base.counts.collectives++;
  begin_range(range_names[request->shape.collective], request->launch.counted_bytes);
  uint32_t place = captured ? TCCL_CAPTURED | ++cuda->collectives.captured_calls : 0;
  const tccl_schedule *schedule = tccl_engine_prepare(&cuda->base, request, place);
  request->launch.gated = tccl_needs_gate(cuda, &request->launch, captured);
  tccl_status status =
      tccl_hopper_run(&request->launch, &request->blocks, &request->extras, schedule, stream);
  nvtxRangePop();
  return status;
}

static tccl_status launch_calls(tccl_cuda *cuda, tccl_request *requests, size_t count,
                                cudaStream_t stream) {
  unsigned long long capture = 0;
  TCCL_TRY(tccl_capture_of(stream, &capture));
  TCCL_TRY(tccl_order_before(&cuda->collectives, stream, capture));
  for (size_t r = 0; r < count; r++) TCCL_TRY(launch_call(cuda, &requests[r], stream, capture));
  return tccl_order_after(&cuda->collectives, stream, capture);
}

/* A paced call's GEMM may already be waiting for it, so the device would not come to rest. */
static void reclaim_before(const tccl_cuda *cuda, const tccl_request *first, cudaStream_t stream) {
  const tccl_memory *memory = &cuda->base.memory;
  unsigned long long capture = 0;
  if (first->extras.pace.windows || !tccl_reclaim_is_due(memory)) return;
  if (!tccl_capture_of(stream, &capture) && !capture) tccl_reclaim(memory);
}

/* The thread that drives a local group may have any current device. */
tccl_status tccl_enqueue_calls(tccl_engine *engine, tccl_request *requests, size_t count,
                               tccl_ordering how) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  tccl_cuda_visit visit;
  if (count && !cuda->local) reclaim_before(cuda, requests, how.stream);
  if (cuda->local) TCCL_TRY(tccl_cuda_enter(engine->memory.device, &visit));
  pthread_mutex_lock(&cuda->launch_lock);
  tccl_status status = launch_calls(cuda, requests, count, how.stream);
  pthread_mutex_unlock(&cuda->launch_lock);
  return cuda->local ? tccl_cuda_leave(&visit, status) : status;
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
  tccl_dev_comm comm = tccl_engine_comm(&cuda->base);
  for (unsigned c = 0; c < count; c++) TCCL_TRY(tccl_order_before(orders[c], stream, capture));
  TCCL_TRY(tccl_hopper_exchange(&comm, batch, stream));
  for (unsigned c = 0; c < count; c++) TCCL_TRY(tccl_order_after(orders[c], stream, capture));
  return TCCL_OK;
}

/* The whole budget, as long as waiting for every peer at once leaves room for one more message. A
 * pair that shares a GPU knows no other rank's, and counts them all in. */
static uint8_t lanes_with(const tccl_cuda *cuda, int peer) {
  const tccl_gpu *own = &cuda->infos[cuda->base.comm.rank].gpu;
  const tccl_gpu *its = &cuda->infos[peer].gpu;
  unsigned ranks = cuda->base.comm.ranks;
  uint64_t sms = tccl_min((unsigned)own->sms, (unsigned)its->sms);
  uint64_t all_sms = tccl_min((unsigned)own->all_sms, (unsigned)its->all_sms);
  if (tccl_same_gpu(own, its)) sms = tccl_min(sms, all_sms / ranks);
  uint64_t room = tccl_min(tccl_max(sms / ranks, TCCL_FEW_LANES), TCCL_CHANNEL_LANES);
  return (uint8_t)tccl_min(cuda->base.config.budget.max_ctas, room);
}

/* Takes the messages that are numbers `first` to below `end` on their channels. */
static void fill_batch(const tccl_cuda *cuda, const tccl_message *messages, size_t count,
                       size_t first, size_t end, tccl_batch *batch) {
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
    batch->messages[batch->count++] = (tccl_batch_message){
        message->buffer,        message->bytes,        message->send,
        (uint8_t)message->peer, (int16_t)(*taken - 1), lanes_with(cuda, message->peer)};
    *taken = (int16_t)batch->count;
  }
}

/* Too many for one launch are cut by their numbers on their channels. Both ends of a channel count
 * alike, so no launch waits for a later one. */
static tccl_status launch_messages(tccl_cuda *cuda, const tccl_message *messages, size_t count,
                                   cudaStream_t stream) {
  unsigned long long capture = 0;
  TCCL_TRY(tccl_capture_of(stream, &capture));
  if (capture) cuda->base.captured = cuda->base.counts.captured_messages = true;
  for (size_t m = 0; m < count && !capture; m++)
    tccl_count_message(&cuda->base.counts, &messages[m], false);
  size_t step = count <= TCCL_MAX_BATCH ? count : MESSAGES_PER_CHANNEL;
  tccl_batch batch;
  for (size_t first = 0, left = count; left; first += step, left -= batch.count) {
    fill_batch(cuda, messages, count, first, first + step, &batch);
    TCCL_TRY(enqueue_batch(cuda, &batch, stream, capture));
  }
  return TCCL_OK;
}

tccl_status tccl_enqueue_messages(tccl_engine *engine, const tccl_message *messages, size_t count,
                                  tccl_ordering how) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  uint64_t bytes = 0;
  for (size_t m = 0; m < count; m++) {
    if (messages[m].send) engine->sent_to |= tccl_rank_bit((unsigned)messages[m].peer);
    bytes += messages[m].bytes;
  }
  const char *name = "tccl:exchange";
  if (count == 1) name = messages->send ? "tccl:send" : "tccl:recv";
  begin_range(name, bytes);
  pthread_mutex_lock(&cuda->launch_lock);
  tccl_status status = launch_messages(cuda, messages, count, how.stream);
  pthread_mutex_unlock(&cuda->launch_lock);
  nvtxRangePop();
  return status;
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

bool tccl_enqueued_have_ended(tccl_engine *engine, bool with_messages) {
  tccl_cuda_visit visit;
  if (tccl_cuda_enter(engine->memory.device, &visit)) return true;
  bool idle = orders_idle(tccl_cuda_of(engine), with_messages);
  tccl_cuda_leave(&visit, TCCL_OK);
  return idle;
}

/* Ranks of one process share CUDA's queues, so a waiting kernel could hold up a peer's copy. */
static tccl_status await_local_ranks(tccl_cuda *cuda) {
  if (!cuda->local) return TCCL_OK;
  const char *name = tccl_cuda_step(cuda, "ready", cuda->steps++).name;
  return tccl_exchange_records(&(tccl_step){cuda->base.config.bootstrap, name}, TCCL_OK);
}

static tccl_status run_on_new_stream(tccl_cuda *cuda, const tccl_request *request,
                                     const tccl_schedule *schedule) {
  const char *action = "running the pair test";
  cudaStream_t stream = NULL;
  TCCL_TRY(tccl_cuda_checked(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), action));
  tccl_status status = await_local_ranks(cuda);
  if (!status) {
    status =
        tccl_hopper_run(&request->launch, &request->blocks, &request->extras, schedule, stream);
  }
  tccl_host_wait wait = {.bootstrap = cuda->base.config.bootstrap};
  cudaError_t error = cudaSuccess;
  while ((error = cudaStreamQuery(stream)) == cudaErrorNotReady) tccl_wait_a_little(&wait);
  tccl_cuda_ignore(cudaStreamDestroy(stream));
  TCCL_TRY(status);
  TCCL_TRY(tccl_cuda_checked(error, action));
  return tccl_wait_status(&wait);
}

tccl_status tccl_enqueue_and_wait(tccl_engine *engine, const tccl_request *request,
                                  const tccl_schedule *schedule) {
  tccl_cuda_visit visit;
  TCCL_TRY(tccl_cuda_enter(engine->memory.device, &visit));
  return tccl_cuda_leave(&visit, run_on_new_stream(tccl_cuda_of(engine), request, schedule));
}
