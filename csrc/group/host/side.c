#include "group/host/side.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cpu/engine.h"
#include "group/failure.h"
#include "group/pair_test.h"
#include "group/sharing.h"
#include "group/side.h"
#include "group/sockets.h"
#include "memory/host.h"

static void poll_interrupt(void *wait) { tccl_poll_interrupt(wait); }

void tccl_poll_after_sleep(tccl_host_wait *wait) {
  tccl_after_sleep = (tccl_sleep_hook){wait ? poll_interrupt : NULL, wait};
}

static tccl_status run_blocking(tccl_side *side, const tccl_request *request,
                                const tccl_schedule *schedule) {
  tccl_host_wait wait = {.group = side->group};
  tccl_poll_after_sleep(&wait);
  bool succeeded = tccl_cpu_try(&request->launch, &request->blocks, &request->extras, schedule);
  tccl_poll_after_sleep(NULL);
  return succeeded && !wait.interrupted ? TCCL_OK : tccl_wait_status(&wait);
}

static tccl_status allocate(tccl_side *side) {
  TCCL_TRY(tccl_side_configure(side, &tccl_host_driver, TCCL_HOST));
  side->site.mailbox = side->mailbox;
  side->site.segments = calloc(1, sizeof(tccl_segment_table));
  side->site.state = aligned_alloc(alignof(tccl_state), sizeof(tccl_state));
  if (!side->site.segments || !side->site.state) return tccl_system_error("allocating the state");
  memset(side->site.state, 0, sizeof(tccl_state));
  TCCL_TRY(tccl_side_start_epochs(side));
  return tccl_sharing_start(side, UINT64_MAX);
}

static tccl_status offer_workspace(tccl_side *side) {
  int descriptor = -1;
  tccl_status status = tccl_host_create(side->site.layout.bytes, &descriptor);
  if (!status) status = tccl_host_map(descriptor, &side->workspaces[side->group->rank]);
  if (!status) {
    tccl_tell(side->group, tccl_peers_of(side->group), &(tccl_note){.kind = TCCL_NOTE_WORKSPACE},
              descriptor);
  }
  tccl_close(&descriptor);
  return status;
}

static tccl_status map_workspaces(tccl_side *side) {
  tccl_group *group = side->group;
  tccl_host_wait wait = {.group = group};
  for (uint32_t awaited = 0; (awaited = tccl_peers_of(group) & ~group->workspaces_sent);) {
    TCCL_TRY(tccl_await_set_up(&wait, awaited));
  }
  TCCL_FOR_RANKS(rank, tccl_peers_of(group)) {
    int descriptor = atomic_exchange(&group->workspace_descriptors[rank], -1);
    if (descriptor < 0) {
      return tccl_error(TCCL_FAILED, "receiving the workspace of rank %u: Too many open files",
                        rank);
    }
    tccl_status status = tccl_host_map(descriptor, &side->workspaces[rank]);
    tccl_close(&descriptor);
    TCCL_TRY(status);
  }
  return tccl_side_note_workspaces(side, tccl_all_ranks(group->ranks));
}

tccl_status tccl_host_open(tccl_group *group) {
  tccl_side *side = &group->sides[TCCL_HOST_SIDE];
  tccl_status status = allocate(side);
  if (!status) status = offer_workspace(side);
  if (!status) status = map_workspaces(side);
  TCCL_TRY(tccl_spread_failure(group, status));
  TCCL_TRY(tccl_test_pairs(side, run_blocking));
  side->state = TCCL_SIDE_OPEN;
  return TCCL_OK;
}

void tccl_host_close(tccl_group *group) {
  tccl_side *side = &group->sides[TCCL_HOST_SIDE];
  tccl_side_free(side);
  for (unsigned rank = 0; rank < TCCL_MAX_RANKS; rank++) {
    int descriptor = group->workspace_descriptors[rank];
    tccl_close(&descriptor);
    if (side->workspaces[rank]) tccl_host_unmap(side->workspaces[rank]);
  }
  free(side->site.state);
  free(side->site.segments);
}
