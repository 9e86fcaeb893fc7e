/* kernels.h, by the CPU engine. */
#include "kernels/kernels.h"

#include "base/clock.h"
#include "base/text.h"
#include "engine/cpu/primitives.h"
#include "engine/cpu/run.h"
#include "memory/cuda/context.h"
#include "tests/core/cuda/mock/internal.h"

typedef struct collective {
  tccl_launch launch;
  tccl_blocks blocks;
  tccl_extras extras;
  tccl_schedule schedule;
  tccl_parts parts;
} collective;

typedef struct exchange {
  tccl_dev_comm comm;
  tccl_batch batch;
} exchange;

static _Atomic uint32_t loaded;

static tccl_status check_launch(const char *function) {
  CHECK_THAT(loaded >> current_device() & 1, "a kernel would be loaded lazily");
  return tccl_cuda_checked(is_injected(function) ? cudaErrorUnknown : cudaSuccess, function);
}

tccl_status tccl_hopper_load(unsigned ranks) {
  (void)ranks;
  CHECK(model_of(gpu_of(current_device()))->major >= 9);
  loaded |= 1U << current_device();
  return check_launch(__func__);
}

static void run_collective(int device, const void *arguments) {
  const collective *call = arguments;
  const tccl_dev_comm *comm = &call->launch.comm;
  check_reaches(device, comm->state);
  check_reaches(device, comm->mailbox);
  for (unsigned rank = 0; rank < comm->ranks && !comm->state->stopped; rank++) {
    check_reaches(device, comm->state->workspaces[rank]);
  }
  tccl_extras extras = call->extras;
  if (extras.parts) extras.parts = (tccl_parts *)&call->parts;
  tccl_cpu_run(&call->launch, &call->blocks, &extras, &call->schedule);
}

tccl_status tccl_hopper_run(const tccl_launch *launch, const tccl_blocks *blocks,
                            const tccl_extras *extras, const tccl_schedule *schedule,
                            void *stream) {
  TCCL_TRY(check_launch(__func__));
  collective call = {*launch, *blocks, *extras, *schedule};
  if (extras->parts) call.parts = *extras->parts;
  launch_kernel(stream, run_collective, &call, sizeof call);
  return TCCL_OK;
}

/* One LL packet holds a message, and no second may be sent before it has been received. That is
 * enough to show which workspaces a pair reaches. */
static void pass_message(int device, const tccl_dev_comm *comm, const tccl_batch_message *message) {
  unsigned sender = message->send ? comm->rank : message->peer;
  char *workspace = comm->state->workspaces[message->send ? message->peer : comm->rank];
  uint64_t *packet = (uint64_t *)(workspace + tccl_ll_message_offset(comm->ranks, sender, 0));
  uint32_t *word = (uint32_t *)message->buffer;
  uint32_t tag = tccl_tag(++comm->state->cursors.pieces[message->send][message->peer][0]);
  CHECK_EQUAL(message->bytes, sizeof *word);
  check_reaches(device, comm->state->workspaces[message->peer]);
  if (message->send) {
    tccl_publish(packet, tccl_ll_packet(*word, tag));
    return;
  }
  while (tccl_tag_of(tccl_consume(packet)) != tag && !tccl_consume(&comm->mailbox->stop)) {
    tccl_sleep_ns(TCCL_MS_NS);
  }
  *word = (uint32_t)*packet;
}

static void run_exchange(int device, const void *arguments) {
  const exchange *call = arguments;
  for (unsigned m = 0; m < call->batch.count; m++) {
    pass_message(device, &call->comm, &call->batch.messages[m]);
  }
}

unsigned mock_channel_lanes;

tccl_status tccl_hopper_exchange(const tccl_dev_comm *comm, const tccl_batch *batch, void *stream) {
  mock_channel_lanes = batch->messages->channel_lanes;
  TCCL_TRY(check_launch(__func__));
  launch_kernel(stream, run_exchange, &(exchange){*comm, *batch}, sizeof(exchange));
  return TCCL_OK;
}

static void spin(int device, const void *arguments) {
  (void)device;
  while (!**(_Atomic bool *const *)arguments) tccl_sleep_ns(TCCL_MS_NS);
}

void mock_launch_spinner(cudaStream_t stream, _Atomic bool *ended) {
  launch_kernel(stream, spin, (const void *)&ended, sizeof ended);
}
