/* The life of a group's CUDA side. A rank posts its card at its first CUDA call of any kind; a
 * collective then needs every card, and a message only its peer's. */
#include "group/cuda/side.h"

#include <stdlib.h>
#include <string.h>

#include "group/bulletin.h"
#include "group/cuda/quiet.h"
#include "group/cuda/workspace.h"
#include "group/ledger.h"
#include "group/pair_test.h"
#include "group/side.h"
#include "group/tunings.h"
#include "memory/cuda/driver.h"

static_assert(sizeof(tccl_gpu_card) <= TCCL_MAX_RECORD_BYTES, "a card can be posted");

_Atomic int tccl_cuda_demand;

bool tccl_has_cuda(void) { return true; }

typedef struct named_step {
  tccl_text name;
  tccl_step step;
} named_step;

static tccl_step *step_of(tccl_cuda *cuda, const char *kind, named_step *storage) {
  storage->name = (tccl_text){""};
  tccl_append(&storage->name, "%s/%u", kind, cuda->resumptions);
  storage->step =
      (tccl_step){cuda->side->group, storage->name.chars, sizeof *cuda->cards, cuda->cards, NULL};
  return &storage->step;
}

static tccl_status make_card(tccl_cuda *cuda, int device) {
  tccl_gpu *gpu = &cuda->cards[cuda->side->group->rank].gpu;
  TCCL_TRY(tccl_side_configure(cuda->side, &tccl_cuda_driver, device));
  TCCL_TRY(tccl_identify_gpu(device, gpu));
  if (!gpu->runs_engine) return TCCL_OK;
  TCCL_TRY(tccl_state_allocate(cuda));
  return tccl_workspace_allocate(cuda);
}

/* This rank's own error comes back to it through the store, in the words that its peers get. */
static tccl_status post_card(tccl_cuda *cuda, tccl_status own) {
  named_step step;
  cuda->cards_read = 0;
  return tccl_post(step_of(cuda, "gpu", &step), own);
}

static tccl_status read_cards(tccl_cuda *cuda, uint32_t ranks) {
  named_step step;
  ranks |= tccl_rank_bit(cuda->side->group->rank);
  TCCL_TRY(tccl_collect(step_of(cuda, "gpu", &step), ranks & ~cuda->cards_read));
  cuda->cards_read |= ranks;
  return TCCL_OK;
}

static tccl_status check_device(const tccl_group *group, int device) {
  if (group->cuda_device == TCCL_HOST || group->cuda_device == device) return TCCL_OK;
  return tccl_error(TCCL_BAD_ARGUMENT, "the tensor is on cuda:%d, but this rank of %s uses cuda:%d",
                    device, group->name, group->cuda_device);
}

static tccl_status begin(tccl_group *group, int device, cudaStream_t stream) {
  unsigned long long capture = 0;
  TCCL_TRY(check_device(group, device));
  TCCL_TRY(tccl_capture_of(stream, &capture));
  if (capture) {
    return tccl_error(TCCL_BAD_ARGUMENT,
                      "%s cannot be set up under CUDA graph capture; make one such call before "
                      "capturing, or pass device_id",
                      group->name);
  }
  if (group->cuda) return TCCL_OK;
  tccl_cuda *cuda = calloc(1, sizeof *cuda);
  if (!cuda) return tccl_spread_failure(group, tccl_system_error("allocating the CUDA side"));
  cuda->side = &group->sides[TCCL_CUDA_SIDE];
  cuda->local = group->local;
  pthread_mutex_init(&cuda->launch_lock, NULL);
  tccl_status own = make_card(cuda, device);
  group->cuda = cuda;
  group->cuda_device = device;
  tccl_cuda_enrol(cuda);
  return post_card(cuda, own);
}

static bool pair_is_served(const tccl_cuda *cuda, unsigned a, unsigned b, tccl_text *reason) {
  return tccl_pair_is_served(&cuda->cards[a].gpu, a, &cuda->cards[b].gpu, b, reason);
}

/* Itself included. */
static int ranks_beside(const tccl_cuda *cuda, unsigned rank) {
  int count = 1;
  for (unsigned other = 0; other < cuda->side->group->ranks; other++) {
    count += other != rank && tccl_same_gpu(&cuda->cards[other].gpu, &cuda->cards[rank].gpu);
  }
  return count;
}

/* From all the cards, so that every rank comes to the same tuning. */
static void tune_side(tccl_cuda *cuda) {
  const tccl_gpu_card *cards = cuda->cards;
  bool alike = true;
  bool shared = false;
  int *sms = &cuda->side->fewest_sms;
  for (unsigned a = 0; a < cuda->side->group->ranks; a++) {
    int sharers = ranks_beside(cuda, a);
    if (!a || cards[a].gpu.sms / sharers < *sms) *sms = cards[a].gpu.sms / sharers;
    alike &= !strcmp(cards[a].gpu.model, cards[0].gpu.model);
    shared |= sharers > 1;
  }
  tccl_tune_cuda_side(cuda->side, alike ? cards[0].gpu.model : NULL, shared);
}

/* A local group counts once, by its busiest GPU. Its ranks there must all fit at once. */
static tccl_status count_demand(tccl_cuda *cuda) {
  tccl_group *group = cuda->side->group;
  int ctas = (int)group->options.max_ctas;
  int sharers = ranks_beside(cuda, group->rank);
  for (unsigned rank = 0; group->local && rank < group->ranks; rank++) {
    int there = ranks_beside(cuda, rank);
    if (there > sharers) sharers = there;
    if (there <= 1 || there * ctas <= cuda->cards[rank].gpu.sms) continue;
    tccl_text cause = {""};
    tccl_append(&cause, "%d ranks share a GPU of %d SMs, so max_ctas must be below %d", there,
                cuda->cards[rank].gpu.sms, cuda->cards[rank].gpu.sms / there + 1);
    return tccl_fail_alike(group, cause.chars);
  }
  if (!group->local || !group->rank) cuda->demand = sharers * ctas;
  tccl_cuda_demand += cuda->demand;
  return TCCL_OK;
}

static tccl_status open_side(tccl_cuda *cuda) {
  tccl_side *side = cuda->side;
  tccl_group *group = side->group;
  TCCL_TRY(read_cards(cuda, tccl_all_ranks(group->ranks)));
  tccl_text reason = {""};
  for (unsigned a = 0; a < group->ranks; a++) {
    for (unsigned b = a; b < group->ranks; b++) {
      if (!pair_is_served(cuda, a, b, &reason)) return tccl_side_hand_on(side, reason.chars);
    }
  }
  TCCL_TRY(tccl_spread_failure(group, tccl_workspaces_map(cuda, tccl_all_ranks(group->ranks))));
  TCCL_TRY(tccl_test_pairs(side, tccl_cuda_run_blocking));
  tune_side(cuda);
  TCCL_TRY(count_demand(cuda));
  side->state = TCCL_SIDE_OPEN;
  return TCCL_OK;
}

static tccl_status open_locked(tccl_group *group, int device, cudaStream_t stream) {
  if (group->sides[TCCL_CUDA_SIDE].state != TCCL_SIDE_CLOSED) return TCCL_OK;
  TCCL_TRY(begin(group, device, stream));
  return open_side(group->cuda);
}

tccl_status tccl_cuda_open(tccl_group *group, int device, void *stream) {
  tccl_side *side = &group->sides[TCCL_CUDA_SIDE];
  if (side->state == TCCL_SIDE_CLOSED) {
    pthread_mutex_lock(&group->set_up_lock);
    tccl_status status = open_locked(group, device, stream);
    pthread_mutex_unlock(&group->set_up_lock);
    TCCL_TRY(status);
  }
  TCCL_TRY(tccl_side_ready(side));
  return check_device(group, device);
}

/* A pair decides by itself, since either rank may not have opened the side yet. */
static tccl_status connect_locked(tccl_group *group, unsigned peer, int device,
                                  cudaStream_t stream) {
  tccl_side *side = &group->sides[TCCL_CUDA_SIDE];
  if (side->state == TCCL_SIDE_SUSPENDED) return tccl_side_ready(side);
  if (!group->cuda || !(group->cuda->cards_read & tccl_rank_bit(peer))) {
    TCCL_TRY(begin(group, device, stream));
    TCCL_TRY(read_cards(group->cuda, tccl_rank_bit(peer)));
  }
  tccl_text reason = {""};
  if (pair_is_served(group->cuda, group->rank, peer, &reason)) {
    return tccl_spread_failure(group, tccl_workspaces_map(group->cuda, tccl_rank_bit(peer)));
  }
  if (group->options.fallback == TCCL_FALLBACK_ERROR) return tccl_side_hand_on(side, reason.chars);
  static atomic_flag said = ATOMIC_FLAG_INIT;
  if (group->rank <= peer && side->state == TCCL_SIDE_CLOSED && !atomic_flag_test_and_set(&said)) {
    tccl_log("%s: some messages are handed on to NCCL: %s", group->name, reason.chars);
  }
  return tccl_error(TCCL_HANDED_ON, "%s", reason.chars);
}

tccl_status tccl_cuda_connect(tccl_group *group, unsigned peer, int device, void *stream) {
  TCCL_TRY(check_device(group, device));
  if (group->cuda_device != TCCL_HOST && group->cuda->mapped & tccl_rank_bit(peer)) return TCCL_OK;
  pthread_mutex_lock(&group->set_up_lock);
  tccl_status status = connect_locked(group, peer, device, stream);
  pthread_mutex_unlock(&group->set_up_lock);
  return status;
}

static tccl_status require_balance(tccl_cuda *cuda, tccl_traffic own) {
  tccl_text name = {""};
  tccl_append(&name, "balance/%u", cuda->meetings++);
  return tccl_require_balance(cuda->side->group, name.chars, own);
}

static tccl_status count_pieces(const tccl_side *side, tccl_traffic *passed) {
  tccl_cursors cursors;
  TCCL_TRY(side->driver->read(side->device, &cursors, &side->site.state->cursors, sizeof cursors));
  for (unsigned c = 0; c < 2 * TCCL_MAX_RANKS; c++) {
    for (unsigned lane = 0; lane < TCCL_CHANNEL_LANES; lane++) {
      passed->amounts[c % 2][c / 2] += cursors.pieces[c % 2][c / 2][lane];
    }
  }
  return TCCL_OK;
}

/* A message in a channel would go with the workspace. The host's counts show one without waiting
 * for its kernel, and the device's include replays. */
static tccl_status drain(tccl_cuda *cuda) {
  tccl_group *group = cuda->side->group;
  TCCL_TRY(tccl_group_synchronize(group));
  TCCL_TRY(require_balance(cuda, tccl_posted_traffic(cuda->side)));
  tccl_host_wait wait = {.group = group};
  tccl_cuda_await_device(&wait);
  TCCL_TRY(tccl_wait_status(&wait));
  tccl_traffic passed = {.unknown = false};
  TCCL_TRY(tccl_spread_failure(group, count_pieces(cuda->side, &passed)));
  return require_balance(cuda, passed);
}

static tccl_status suspend(tccl_cuda *cuda) {
  tccl_side *side = cuda->side;
  TCCL_TRY(drain(cuda));
  side->state = TCCL_SIDE_SUSPENDED;
  tccl_status own = tccl_state_stop(cuda, TCCL_SUSPENDED);
  tccl_workspaces_free(cuda);
  tccl_memory_trim();
  /* The memory is back only when every peer has unmapped it. */
  named_step step;
  return tccl_exchange_records(step_of(cuda, "suspended", &step), own);
}

static tccl_status resume(tccl_cuda *cuda) {
  static const tccl_cursors fresh;
  tccl_side *side = cuda->side;
  uint32_t all = tccl_all_ranks(side->group->ranks);
  TCCL_TRY(tccl_group_check(side->group));
  cuda->resumptions++;
  TCCL_TRY(post_card(cuda, tccl_workspace_allocate(cuda)));
  TCCL_TRY(read_cards(cuda, all));
  tccl_status own = tccl_workspaces_map(cuda, all);
  if (!own)
    own = side->driver->write(side->device, &side->site.state->cursors, &fresh, sizeof fresh);
  if (!own) own = tccl_state_restart(cuda);
  named_step step;
  TCCL_TRY(tccl_exchange_records(step_of(cuda, "resumed", &step), own));
  side->state = TCCL_SIDE_OPEN;
  return TCCL_OK;
}

static tccl_status change_from(tccl_group *group, tccl_side_state state,
                               tccl_status (*change)(tccl_cuda *cuda)) {
  TCCL_TRY(tccl_require_own(group));
  pthread_mutex_lock(&group->set_up_lock);
  bool applies = group->sides[TCCL_CUDA_SIDE].state == (int)state;
  tccl_status status = applies ? change(group->cuda) : TCCL_OK;
  pthread_mutex_unlock(&group->set_up_lock);
  return status;
}

tccl_status tccl_group_suspend(tccl_group *group) {
  return change_from(group, TCCL_SIDE_OPEN, suspend);
}

tccl_status tccl_group_resume(tccl_group *group) {
  return change_from(group, TCCL_SIDE_SUSPENDED, resume);
}

uint64_t tccl_cuda_bytes(const tccl_group *group) {
  bool held = group->cuda_device != TCCL_HOST && group->cuda->mapped;
  return held ? group->sides[TCCL_CUDA_SIDE].site.layout.bytes : 0;
}

bool tccl_cuda_captured(const tccl_group *group) {
  return group->cuda_device != TCCL_HOST && group->cuda->captured;
}

void tccl_cuda_close(tccl_group *group, bool quiet) {
  tccl_side *side = &group->sides[TCCL_CUDA_SIDE];
  tccl_cuda *cuda = group->cuda;
  tccl_side_free(side);
  if (!cuda) {
    free(side->mailbox);
    return;
  }
  /* No abort can reach the kernels from here on. The mailbox ends those that wait, and the state
   * later replays. */
  *(_Atomic uint64_t *)&side->mailbox->stop = tccl_verdict(TCCL_DESTROYED, group->rank, 0);
  if (cuda->captured) {
    tccl_state_stop(cuda, TCCL_DESTROYED);
    tccl_tombstone_init(&cuda->tombstone, group);
    if (quiet) tccl_tombstone_arm(&cuda->tombstone);
    cuda->tombstone_armed = quiet;
  }
  tccl_cuda_demand -= cuda->demand;
  tccl_cuda_leave_remains(cuda);
}
