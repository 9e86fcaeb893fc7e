#include "engine/cuda/workspace.h"

#include <stdlib.h>

#include "base/thread.h"
#include "kernels/kernels.h"
#include "memory/cuda/context.h"
#include "memory/cuda/driver.h"
#include "memory/mapper.h"

static tccl_status load_kernels(int device, unsigned ranks) {
  tccl_cuda_visit visit;
  TCCL_TRY(tccl_cuda_enter(device, &visit));
  return tccl_cuda_leave(&visit, tccl_hopper_load(ranks));
}

static tccl_status allocate_zeros(int device, uint64_t bytes, void *pointer) {
  return tccl_cuda_allocate(device, bytes, bytes, (void **)pointer);
}

tccl_status tccl_state_allocate(tccl_cuda *cuda) {
  tccl_engine *engine = &cuda->base;
  tccl_dev_comm *comm = &engine->comm;
  int device = engine->memory.device;
  TCCL_TRY(load_kernels(device, comm->ranks));
  TCCL_TRY(
      tccl_cuda_pin(device, engine->mailbox, sizeof *engine->mailbox, (void **)&comm->mailbox));
  TCCL_TRY(allocate_zeros(device, sizeof *comm->segments, (void *)&comm->segments));
  TCCL_TRY(allocate_zeros(device, sizeof *comm->state, (void *)&comm->state));
  return tccl_engine_start(engine, cuda->infos[comm->rank].gpu.memory_bytes);
}

tccl_status tccl_state_stop(const tccl_engine *engine, tccl_cause cause) {
  int device = engine->memory.device;
  tccl_state *state = engine->comm.state;
  uint64_t epoch = 0;
  TCCL_TRY(tccl_cuda_driver.read(device, &epoch, &state->epoch, sizeof epoch));
  uint64_t error = cause ? tccl_error_code(cause, engine->comm.rank, 0) : 0;
  uint64_t busy = tccl_idle_after(epoch) | (cause ? TCCL_BARRED : 0);
  TCCL_TRY(tccl_cuda_driver.write(device, &state->stopped, &error, sizeof error));
  return tccl_cuda_driver.write(device, &state->busy, &busy, sizeof busy);
}

static void *synchronize(void *device) {
  tccl_cuda_driver.synchronize((int)(intptr_t)device);
  return NULL;
}

bool tccl_await_device(tccl_engine *engine, tccl_host_wait *wait) {
  void *device = (void *)(intptr_t)engine->memory.device;
  pthread_t thread = 0;
  if (tccl_start_thread(&thread, "tccl-device", synchronize, device)) {
    synchronize(device);
    return true;
  }
  while (pthread_tryjoin_np(thread, NULL)) {
    if (tccl_outlasts_failure(wait)) {
      pthread_detach(thread);
      return false;
    }
    tccl_wait_a_little(wait);
  }
  return true;
}

tccl_status tccl_workspace_allocate(tccl_cuda *cuda) {
  tccl_engine *engine = &cuda->base;
  tccl_gpu_info *own = &cuda->infos[engine->comm.rank];
  char **workspace = &engine->workspaces[engine->comm.rank];
  const tccl_layout *layout = &engine->comm.layout;
  own->device = engine->memory.device;
  /* Whole 2 MiB pages, so that the handle stands for nothing else. */
  TCCL_TRY(tccl_cuda_allocate(own->device, tccl_round_up(layout->bytes, 2 << 20),
                              layout->staging_offset, (void **)workspace));
  own->workspace_address = *workspace;
  TCCL_TRY(tccl_engine_add_workspace(engine, engine->comm.rank));
  return tccl_cuda_driver.export_allocation(own->device, *workspace, &own->workspace);
}

/* Memory that the peer once had at the workspace's address may still be open here. */
static tccl_status open_workspace(tccl_engine *engine, const tccl_handle *handle,
                                  char **workspace) {
  if (!tccl_cuda_driver.open_allocation(engine->memory.device, handle, workspace)) return TCCL_OK;
  tccl_mapper_settle();
  if (tccl_await_device(engine, &(tccl_host_wait){engine->config.bootstrap})) tccl_memory_trim();
  return tccl_cuda_driver.open_allocation(engine->memory.device, handle, workspace);
}

static tccl_status enable_peer_access(int device, int peer) {
  tccl_cuda_visit visit;
  if (peer == device) return TCCL_OK;
  TCCL_TRY(tccl_cuda_enter(device, &visit));
  cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
  (void)cudaGetLastError();
  if (error == cudaErrorPeerAccessAlreadyEnabled) error = cudaSuccess;
  return tccl_cuda_leave(&visit, tccl_cuda_checked(error, "enabling peer access"));
}

tccl_status tccl_workspaces_map(tccl_cuda *cuda, uint32_t ranks) {
  tccl_engine *engine = &cuda->base;
  const tccl_bootstrap *bootstrap = engine->config.bootstrap;
  TCCL_FOR_RANKS(rank, ranks & ~engine->mapped) {
    const tccl_gpu_info *peer = &cuda->infos[rank];
    if (cuda->local) {
      TCCL_TRY(enable_peer_access(engine->memory.device, peer->device));
      engine->workspaces[rank] = peer->workspace_address;
    } else if (bootstrap->processes[rank].id == bootstrap->processes[bootstrap->rank].id) {
      return tccl_error(TCCL_FAILED,
                        "rank %u is in the same process, which on CUDA takes a local group", rank);
    } else {
      TCCL_TRY(open_workspace(engine, &peer->workspace, &engine->workspaces[rank]));
    }
    TCCL_TRY(tccl_engine_add_workspace(engine, rank));
    tccl_control_message mapped = {.kind = TCCL_CONTROL_WORKSPACE, .engine = TCCL_CUDA_ENGINE};
    tccl_tell(bootstrap, tccl_rank_bit(rank), &mapped, -1);
  }
  return TCCL_OK;
}

void tccl_workspaces_free(tccl_cuda *cuda) {
  tccl_engine *engine = &cuda->base;
  engine->mapped = 0;
  for (unsigned rank = 0; rank < engine->comm.ranks; rank++) {
    if (!engine->workspaces[rank]) continue;
    if (rank == engine->comm.rank) {
      tccl_cuda_free(engine->memory.device, engine->workspaces[rank]);
    } else if (!cuda->local) {
      tccl_cuda_driver.close_allocation(engine->memory.device, engine->workspaces[rank]);
    }
    engine->workspaces[rank] = NULL;
  }
}

static void destroy_orders(tccl_cuda *cuda) {
  tccl_cuda_visit visit;
  if (tccl_cuda_enter(cuda->base.memory.device, &visit)) return;
  tccl_order_destroy(&cuda->collectives);
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++)
    tccl_order_destroy(&cuda->channels[c % 2][c / 2]);
  tccl_cuda_leave(&visit, TCCL_OK);
}

void tccl_cuda_engine_free(tccl_engine *engine) {
  tccl_cuda *cuda = tccl_cuda_of(engine);
  int device = engine->memory.device;
  /* Freeing would wait for the device too, but would hold up other threads' launches. */
  if (engine->comm.state) tccl_cuda_driver.synchronize(device);
  /* A local peer has no mapping that would keep the workspace alive under its kernels. */
  TCCL_FOR_RANKS(rank, cuda->local ? engine->mapped : 0) {
    tccl_cuda_driver.synchronize(cuda->infos[rank].device);
  }
  tccl_workspaces_free(cuda);
  destroy_orders(cuda);
  if (engine->captured) {
    if (!cuda->tombstone_armed) tccl_tombstone_arm(&cuda->tombstone);
    return;
  }
  if (engine->comm.segments) tccl_cuda_free(device, engine->comm.segments);
  if (engine->comm.state) tccl_cuda_free(device, engine->comm.state);
  if (engine->comm.mailbox) tccl_cuda_unpin(device, engine->mailbox);
  free(engine->mailbox);
  free(cuda);
}
