#include "group/cuda/workspace.h"

#include <stdlib.h>

#include "group/cuda/quiet.h"
#include "group/mapper.h"
#include "group/sharing.h"
#include "group/side.h"
#include "kernels/kernels.h"
#include "memory/cuda/context.h"
#include "memory/cuda/driver.h"

static tccl_status load_kernels(int device, unsigned ranks) {
  tccl_cuda_visit visit;
  TCCL_TRY(tccl_cuda_enter(device, &visit));
  return tccl_cuda_leave(&visit, tccl_hopper_load(ranks));
}

static tccl_status allocate_zeros(int device, uint64_t bytes, void *pointer) {
  return tccl_cuda_allocate(device, bytes, bytes, (void **)pointer);
}

tccl_status tccl_state_allocate(tccl_cuda *cuda) {
  tccl_side *side = cuda->side;
  tccl_site *site = &side->site;
  TCCL_TRY(load_kernels(side->device, site->ranks));
  TCCL_TRY(
      tccl_cuda_pin(side->device, side->mailbox, sizeof *side->mailbox, (void **)&site->mailbox));
  TCCL_TRY(allocate_zeros(side->device, sizeof *site->segments, (void *)&site->segments));
  TCCL_TRY(allocate_zeros(side->device, sizeof *site->state, (void *)&site->state));
  TCCL_TRY(tccl_side_start_epochs(side));
  return tccl_sharing_start(side, cuda->cards[side->group->rank].gpu.memory_bytes);
}

static tccl_status write_stopped(const tccl_side *side, uint64_t verdict) {
  tccl_state *state = side->site.state;
  uint64_t epoch = 0;
  TCCL_TRY(side->driver->read(side->device, &epoch, &state->epoch, sizeof epoch));
  uint64_t busy = tccl_idle_after(epoch) | (verdict ? TCCL_BARRED : 0);
  TCCL_TRY(side->driver->write(side->device, &state->stopped, &verdict, sizeof verdict));
  return side->driver->write(side->device, &state->busy, &busy, sizeof busy);
}

tccl_status tccl_state_stop(const tccl_cuda *cuda, tccl_cause cause) {
  return write_stopped(cuda->side, tccl_verdict(cause, cuda->side->group->rank, 0));
}

tccl_status tccl_state_restart(const tccl_cuda *cuda) { return write_stopped(cuda->side, 0); }

static void destroy_orders(tccl_cuda *cuda) {
  tccl_cuda_visit visit;
  if (tccl_cuda_enter(cuda->side->device, &visit)) return;
  tccl_order_destroy(&cuda->collectives);
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++)
    tccl_order_destroy(&cuda->channels[c % 2][c / 2]);
  tccl_cuda_leave(&visit, TCCL_OK);
}

void tccl_cuda_free_side(tccl_cuda *cuda) {
  const tccl_side *side = cuda->side;
  /* Freeing would wait for the device too, but would hold up other threads' launches. */
  if (side->site.state) side->driver->synchronize(side->device);
  /* A local peer has no mapping that would keep the workspace alive under its kernels. */
  TCCL_FOR_RANKS(rank, cuda->local ? cuda->mapped : 0) {
    side->driver->synchronize(cuda->cards[rank].device);
  }
  tccl_workspaces_free(cuda);
  destroy_orders(cuda);
  if (cuda->captured) {
    if (!cuda->tombstone_armed) tccl_tombstone_arm(&cuda->tombstone);
    return;
  }
  if (side->site.segments) tccl_cuda_free(side->device, side->site.segments);
  if (side->site.state) tccl_cuda_free(side->device, side->site.state);
  if (side->site.mailbox) tccl_cuda_unpin(side->device, side->mailbox);
  free(side->mailbox);
  free(cuda);
}

tccl_status tccl_workspace_allocate(tccl_cuda *cuda) {
  tccl_side *side = cuda->side;
  unsigned rank = side->group->rank;
  const tccl_layout *layout = &side->site.layout;
  /* Whole 2 MiB pages, so that the handle stands for nothing else. */
  TCCL_TRY(tccl_cuda_allocate(side->device, tccl_round_up(layout->bytes, 2 << 20),
                              layout->staging_offset, (void **)&side->workspaces[rank]));
  TCCL_TRY(tccl_side_note_workspaces(side, tccl_rank_bit(rank)));
  cuda->cards[rank].workspace_address = side->workspaces[rank];
  cuda->cards[rank].device = side->device;
  cuda->mapped = tccl_rank_bit(rank);
  return side->driver->export_allocation(side->device, side->workspaces[rank],
                                         &cuda->cards[rank].workspace);
}

/* Memory that the peer once had at the workspace's address may still be open here. */
static tccl_status open_workspace(tccl_cuda *cuda, unsigned rank) {
  tccl_side *side = cuda->side;
  const tccl_handle *handle = &cuda->cards[rank].workspace;
  if (!side->driver->open_allocation(side->device, handle, &side->workspaces[rank])) return TCCL_OK;
  tccl_mapper_settle();
  if (tccl_cuda_await_device(&(tccl_host_wait){.group = side->group})) tccl_memory_trim();
  return side->driver->open_allocation(side->device, handle, &side->workspaces[rank]);
}

tccl_status tccl_workspaces_map(tccl_cuda *cuda, uint32_t ranks) {
  tccl_side *side = cuda->side;
  const tccl_group *group = side->group;
  TCCL_FOR_RANKS(rank, ranks & ~cuda->mapped) {
    if (cuda->local) {
      side->workspaces[rank] = cuda->cards[rank].workspace_address;
    } else if (group->links[rank].process == group->links[group->rank].process) {
      return tccl_error(TCCL_FAILED,
                        "rank %u is in the same process, which on CUDA takes a local group", rank);
    } else {
      TCCL_TRY(open_workspace(cuda, rank));
    }
    TCCL_TRY(tccl_side_note_workspaces(side, tccl_rank_bit(rank)));
    cuda->mapped |= tccl_rank_bit(rank);
    tccl_tell(group, tccl_rank_bit(rank), &(tccl_note){.kind = TCCL_NOTE_CONNECTED}, -1);
  }
  return TCCL_OK;
}

void tccl_workspaces_free(tccl_cuda *cuda) {
  tccl_side *side = cuda->side;
  cuda->mapped = 0;
  for (unsigned rank = 0; rank < side->site.ranks; rank++) {
    if (!side->workspaces[rank]) continue;
    if (rank == side->site.rank) {
      tccl_cuda_free(side->device, side->workspaces[rank]);
    } else if (!cuda->local) {
      side->driver->close_allocation(side->device, side->workspaces[rank]);
    }
    side->workspaces[rank] = NULL;
  }
}
