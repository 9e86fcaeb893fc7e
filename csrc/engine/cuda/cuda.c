/* The CUDA engine's life. A rank posts its info at its first CUDA call of any kind; a collective
 * then needs every rank's, and a message only its peer's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cuda/enqueue.h"
#include "engine/cuda/gate.h"
#include "engine/cuda/workspace.h"
#include "engine/trim.h"
#include "memory/cuda/context.h"
#include "memory/cuda/driver.h"

enum { CHANNELS_BYTES = 24 << 20 };

static_assert(sizeof(tccl_gpu_info) <= TCCL_MAX_RECORD_BYTES, "an info can be posted");

bool tccl_has_cuda(void) { return true; }

/* This rank's own error comes back to it through the store, in the words that its peers get. */
static tccl_status post_info(tccl_cuda *cuda, tccl_status own) {
  tccl_step step = tccl_cuda_step(cuda, "gpu", cuda->resumptions);
  cuda->infos_read = 0;
  return tccl_post(&step, own);
}

static tccl_status read_infos(tccl_cuda *cuda, uint32_t ranks) {
  tccl_step step = tccl_cuda_step(cuda, "gpu", cuda->resumptions);
  ranks |= tccl_rank_bit(step.bootstrap->rank);
  TCCL_TRY(tccl_collect(&step, ranks & ~cuda->infos_read));
  cuda->infos_read |= ranks;
  return TCCL_OK;
}

static tccl_status allocate(tccl_cuda *cuda, int device) {
  const tccl_engine_config *config = &cuda->base.config;
  tccl_gpu *gpu = &cuda->infos[config->bootstrap->rank].gpu;
  uint64_t channel_bytes = tccl_min(
      tccl_round_down(CHANNELS_BYTES / config->bootstrap->ranks, TCCL_CUT_BYTES),
      tccl_min(config->budget.max_ctas, TCCL_FEW_LANES) * TCCL_CHANNEL_SLOTS * TCCL_PIECE_BYTES);
  TCCL_TRY(tccl_engine_configure(&cuda->base, &tccl_cuda_driver, device, (uint32_t)channel_bytes));
  TCCL_TRY(tccl_identify_gpu(device, gpu));
  if (!gpu->runs_engine) return TCCL_OK;
  TCCL_TRY(tccl_state_allocate(cuda));
  return tccl_workspace_allocate(cuda);
}

static tccl_status check_local_device(const tccl_bootstrap *bootstrap, int device) {
  const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
  TCCL_REQUIRE(bootstrap->ranks == 1 || !blocking || *blocking != '1',
               "under CUDA_LAUNCH_BLOCKING=1, one thread cannot launch ranks that wait for each "
               "other; unset it");
  int present = 0;
  TCCL_TRY(tccl_cuda_checked(cudaGetDeviceCount(&present), "counting the GPUs"));
  TCCL_REQUIRE(device >= 0 && device < present, "there is no cuda:%d among the %d GPUs", device,
               present);
  return TCCL_OK;
}

/* Before any wait for peers. The first time, it takes the device and posts this rank's info. */
static tccl_status attach(tccl_cuda *cuda, int device, cudaStream_t stream) {
  const tccl_bootstrap *bootstrap = cuda->base.config.bootstrap;
  unsigned long long capture = 0;
  TCCL_TRY(bootstrap->local ? check_local_device(bootstrap, device)
                            : tccl_capture_of(stream, &capture));
  TCCL_REQUIRE(!capture,
               "%s cannot be set up under CUDA graph capture; make one such call before "
               "capturing, or pass device_id",
               bootstrap->name);
  if (cuda->base.attached) return TCCL_OK;
  cuda->local = bootstrap->local;
  tccl_status own = allocate(cuda, device);
  cuda->base.attached = true;
  tccl_trim_watch(&cuda->base);
  return post_info(cuda, own);
}

static tccl_status require_served(const tccl_cuda *cuda, unsigned a, unsigned b) {
  tccl_text reason = {""};
  bool served = tccl_pair_is_served(&cuda->infos[a].gpu, a, &cuda->infos[b].gpu, b, &reason);
  return served ? TCCL_OK : tccl_error(TCCL_HANDED_ON, "%s", reason.chars);
}

/* Itself included. */
static int ranks_beside(const tccl_cuda *cuda, unsigned rank) {
  int count = 1;
  for (unsigned other = 0; other < cuda->base.comm.ranks; other++) {
    count += other != rank && tccl_same_gpu(&cuda->infos[other].gpu, &cuda->infos[rank].gpu);
  }
  return count;
}

/* How many ranks take turns on each of this one's SMs. MPS spreads the processes' parts apart. */
static int ranks_on_its_sms(const tccl_cuda *cuda, unsigned rank) {
  const tccl_gpu *gpu = &cuda->infos[rank].gpu;
  int beside = ranks_beside(cuda, rank);
  int rounded = (beside * gpu->sms + gpu->all_sms / 2) / gpu->all_sms;
  if (cuda->local) return beside;
  return rounded ? rounded : 1;
}

static int lower(int a, int b) { return a < b ? a : b; }

static tccl_gpu_rates lower_rates(tccl_gpu_rates a, tccl_gpu_rates b) {
  return (tccl_gpu_rates){lower(a.capability, b.capability), lower(a.sm_mhz, b.sm_mhz),
                          lower(a.memory_gb_s, b.memory_gb_s), lower(a.nvlinks, b.nvlinks)};
}

/* From all the infos, so that every rank comes to the same tuning. */
static void describe_hardware(tccl_cuda *cuda) {
  tccl_engine *engine = &cuda->base;
  const tccl_gpu_info *infos = cuda->infos;
  bool alike = true;
  bool shared = false;
  for (unsigned a = 0; a < engine->comm.ranks; a++) {
    int sms = infos[a].gpu.sms / ranks_on_its_sms(cuda, a);
    if (!a || sms < engine->fewest_sms) engine->fewest_sms = sms;
    engine->rates = a ? lower_rates(engine->rates, infos[a].gpu.rates) : infos[a].gpu.rates;
    alike &= !strcmp(infos[a].gpu.model, infos[0].gpu.model);
    shared |= ranks_beside(cuda, a) > 1;
  }
  /* A norm needs all its CTAs on the GPU at once. */
  engine->config.alone_ctas =
      (unsigned)tccl_min(engine->config.alone_ctas, tccl_max((uint64_t)engine->fewest_sms, 1));
  if (shared) engine->config.policy.defaults = &tccl_shared_gpu_defaults;
  (void)snprintf(engine->hardware, sizeof engine->hardware, "%s%s",
                 alike ? infos[0].gpu.model : "mixed GPUs", shared ? ", ranks share a GPU" : "");
}

/* A local group's ranks on one GPU must all fit at once. */
static tccl_status check_local_ctas(const tccl_cuda *cuda) {
  const tccl_dev_comm *comm = &cuda->base.comm;
  int ctas = (int)cuda->base.config.budget.max_ctas;
  for (unsigned rank = 0; cuda->local && rank < comm->ranks; rank++) {
    int there = ranks_beside(cuda, rank);
    if (there <= 1 || there * ctas <= cuda->infos[rank].gpu.sms) continue;
    tccl_text cause = {""};
    tccl_append(&cause, "%d ranks share a GPU of %d SMs, so max_ctas must be below %d", there,
                cuda->infos[rank].gpu.sms, cuda->infos[rank].gpu.sms / there + 1);
    return tccl_common_error(cause.chars);
  }
  return TCCL_OK;
}

static tccl_status open_engine(tccl_engine *engine, int device, void *stream) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  unsigned ranks = engine->config.bootstrap->ranks;
  TCCL_TRY(attach(cuda, device, stream));
  TCCL_TRY(read_infos(cuda, tccl_all_ranks(ranks)));
  TCCL_FOR_RANKS(peer, tccl_peers_of(engine->config.bootstrap)) {
    if (require_served(cuda, engine->comm.rank, peer)) tccl_workspace_decline(cuda, peer);
  }
  for (unsigned a = 0; a < ranks; a++) {
    for (unsigned b = a; b < ranks; b++) TCCL_TRY(require_served(cuda, a, b));
  }
  TCCL_TRY(tccl_workspaces_map(cuda, tccl_all_ranks(ranks)));
  describe_hardware(cuda);
  TCCL_TRY(check_local_ctas(cuda));
  unsigned rank = engine->comm.rank;
  tccl_gate_add(cuda, ranks_on_its_sms(cuda, rank), ranks_beside(cuda, rank) > 1);
  return TCCL_OK;
}

/* A pair decides by itself, since either rank may not have opened the engine yet. */
static tccl_status connect_peer(tccl_engine *engine, unsigned peer, int device, void *stream) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  if (!(cuda->infos_read & tccl_rank_bit(peer))) {
    TCCL_TRY(attach(cuda, device, stream));
    TCCL_TRY(read_infos(cuda, tccl_rank_bit(peer)));
  }
  TCCL_TRY(require_served(cuda, engine->comm.rank, peer));
  return tccl_workspaces_map(cuda, tccl_rank_bit(peer));
}

static tccl_status is_capturing(tccl_engine *engine, void *stream, bool *capturing) {
  tccl_cuda_visit visit;
  unsigned long long capture = 0;
  TCCL_TRY(tccl_cuda_enter(engine->memory.device, &visit));
  tccl_status status = tccl_cuda_leave(&visit, tccl_capture_of(stream, &capture));
  *capturing = capture != 0;
  return status;
}

/* A message in a channel would go with the workspace. The host's counts show one without waiting
 * for its kernel, and the device's include replays. */
static tccl_status drain(tccl_cuda *cuda) {
  tccl_engine *engine = &cuda->base;
  TCCL_TRY(tccl_require_balance(tccl_cuda_step(cuda, "balance", cuda->steps++),
                                tccl_posted_traffic(&engine->counts)));
  tccl_host_wait wait = {.bootstrap = engine->config.bootstrap};
  tccl_await_device(engine, &wait);
  TCCL_TRY(tccl_wait_status(&wait));
  tccl_cursors cursors;
  TCCL_TRY(tccl_cuda_driver.read(engine->memory.device, &cursors, &engine->comm.state->cursors,
                                 sizeof cursors));
  tccl_traffic passed = {.unknown = false};
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++) {
    for (unsigned lane = 0; lane < TCCL_CHANNEL_LANES; lane++) {
      passed.amounts[c % 2][c / 2] += cursors.pieces[c % 2][c / 2][lane];
    }
  }
  return tccl_require_balance(tccl_cuda_step(cuda, "balance", cuda->steps++), passed);
}

static tccl_status suspend(tccl_engine *engine) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  TCCL_TRY(drain(cuda));
  tccl_status own = tccl_state_stop(engine, TCCL_SUSPENDED);
  tccl_workspaces_free(cuda);
  tccl_memory_trim();
  /* The memory is back only when every peer has unmapped it. */
  tccl_step step = tccl_cuda_step(cuda, "suspended", cuda->resumptions);
  return tccl_exchange_records(&step, own);
}

static tccl_status resume(tccl_engine *engine) {
  static const tccl_cursors fresh;
  tccl_cuda *cuda = tccl_cuda_of(engine);
  uint32_t all = tccl_all_ranks(engine->comm.ranks);
  cuda->resumptions++;
  TCCL_TRY(post_info(cuda, tccl_workspace_allocate(cuda)));
  TCCL_TRY(read_infos(cuda, all));
  tccl_status own = tccl_workspaces_map(cuda, all);
  if (!own) {
    own = tccl_cuda_driver.write(engine->memory.device, &engine->comm.state->cursors, &fresh,
                                 sizeof fresh);
  }
  if (!own) own = tccl_state_stop(engine, TCCL_NO_CAUSE);
  tccl_step step = tccl_cuda_step(cuda, "resumed", cuda->resumptions);
  return tccl_exchange_records(&step, own);
}

/* No abort can reach the kernels from here on. The mailbox ends those that wait, and the state
 * later replays. */
static bool close_engine(tccl_engine *engine, bool idle) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  *(_Atomic uint64_t *)&engine->mailbox->stop =
      tccl_error_code(TCCL_DESTROYED, engine->comm.rank, 0);
  if (engine->captured) {
    tccl_state_stop(engine, TCCL_DESTROYED);
    tccl_tombstone_init(&cuda->tombstone, engine);
    if (idle) tccl_tombstone_arm(&cuda->tombstone);
    cuda->tombstone_armed = idle;
  }
  tccl_gate_remove(cuda);
  return true;
}

tccl_status tccl_cuda_engine_create(const tccl_engine_config *config, tccl_engine **engine) {
  static const tccl_engine_ops ops = {.open = open_engine,
                                      .connect = connect_peer,
                                      .run_now = tccl_enqueue_and_wait,
                                      .run = tccl_enqueue_calls,
                                      .exchange = tccl_enqueue_messages,
                                      .idle = tccl_enqueued_have_ended,
                                      .await_device = tccl_await_device,
                                      .is_capturing = is_capturing,
                                      .suspend = suspend,
                                      .resume = resume,
                                      .close = close_engine,
                                      .free = tccl_cuda_engine_free};
  TCCL_TRY(tccl_engine_create(TCCL_CUDA_ENGINE, &ops, sizeof(tccl_cuda), config, engine));
  pthread_mutex_init(&tccl_cuda_of(*engine)->launch_lock, NULL);
  return TCCL_OK;
}
