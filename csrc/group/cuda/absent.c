/* The CUDA side of a build without a CUDA toolkit. It is always handed on, and so never open. */
#include <stdlib.h>

#include "group/cuda/side.h"

static tccl_status refuse(void) {
  return tccl_error(TCCL_BAD_ARGUMENT, "this tccl was built without a CUDA toolkit");
}

bool tccl_has_cuda(void) { return false; }

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

tccl_status tccl_cuda_open(tccl_group *group, int device, void *stream) { return refuse(); }

tccl_status tccl_cuda_connect(tccl_group *group, unsigned peer, int device, void *stream) {
  return refuse();
}

tccl_status tccl_cuda_call(tccl_group *group, const tccl_call *call, void *stream) {
  return refuse();
}

tccl_status tccl_cuda_exchange(tccl_group *group, const tccl_message *messages, size_t count,
                               void *stream) {
  return refuse();
}

tccl_status tccl_cuda_join(const int *devices, unsigned count) { return refuse(); }
tccl_status tccl_cuda_open_local(tccl_group *group, int device) { return refuse(); }

tccl_status tccl_cuda_call_local(tccl_group *const *ranks, const tccl_call *calls,
                                 void *const *streams) {
  return refuse();
}

tccl_status tccl_group_suspend(tccl_group *group) { return TCCL_OK; }
tccl_status tccl_group_resume(tccl_group *group) { return TCCL_OK; }
bool tccl_cuda_idle(tccl_group *group, bool with_messages) { return true; }
bool tccl_cuda_captured(const tccl_group *group) { return false; }
bool tccl_cuda_all_idle(int ignored_device) { return true; }
bool tccl_cuda_settle(tccl_host_wait *wait) { return true; }
bool tccl_cuda_free_remains(void) { return false; }
uint64_t tccl_cuda_bytes(const tccl_group *group) { return 0; }

tccl_status tccl_cuda_order(tccl_group *group, void *stream) { return TCCL_OK; }

void tccl_cuda_close(tccl_group *group, bool quiet) { free(group->sides[TCCL_CUDA_SIDE].mailbox); }

/* NOLINTEND(misc-unused-parameters) */
