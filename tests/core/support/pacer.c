#include "tests/core/support/pacer.h"

#include <sched.h>
#include <stdlib.h>

#include "engine/cpu/primitives.h"
#include "tests/core/support/pattern.h"

/* The buffer that holds all blocks, in bytes. */
typedef struct blocks {
  unsigned count;
  uint64_t ends[TCCL_MAX_RANKS], longest, window;
} blocks;

static blocks blocks_of(const tccl_call *call, unsigned ranks) {
  uint64_t element = tccl_dtype_of(call->dtype)->bytes;
  blocks cut = {ranks, .window = call->pacing->window_count * element};
  uint64_t end = 0;
  for (unsigned r = 0; r < ranks; r++) {
    uint64_t count = call->counts ? call->counts[r] : call->count;
    if (call->collective == TCCL_ALL_REDUCE) {
      count = tccl_min(tccl_divide_up(count, ranks), count - end / element);
    }
    cut.ends[r] = end += count * element;
    cut.longest = tccl_max(cut.longest, count * element);
  }
  return cut;
}

static void copy_window(const blocks *cut, uint64_t window, char *to, const char *from) {
  for (unsigned r = 0; r < cut->count; r++) {
    uint64_t begin = (r ? cut->ends[r - 1] : 0) + window * cut->window;
    if (begin >= cut->ends[r]) continue;
    memcpy(to + begin, from + begin, tccl_min(cut->window, cut->ends[r] - begin));
  }
}

tccl_status run_paced(const member *self, tccl_call call, tccl_pacing pacing, bool peeks) {
  call.pacing = &pacing;
  CHECK(self->team->ranks);
  blocks cut = blocks_of(&call, self->team->ranks);
  uint64_t windows = tccl_divide_up(cut.longest, cut.window);
  uint64_t bytes = cut.ends[cut.count - 1];
  bool produces = reduces(call.collective);
  char *buffer = produces ? (char *)call.input : call.output;
  char *copy = malloc(bytes + 1);
  pacing.counters = calloc(windows + 1, sizeof *pacing.counters);
  CHECK(copy && pacing.counters);
  if (produces) memcpy(copy, buffer, bytes);
  if (produces) memset(buffer, 0x3c, bytes);

  receipt pending;
  tccl_completion completion = expect_completion(&pending);
  tccl_status status = tccl_host_call(self->group, &call, &completion);
  for (uint64_t w = 0; produces && w < windows; w++) {
    for (uint64_t count = 1; count <= pacing.full; count++) {
      sched_yield();
      if (count == pacing.full) copy_window(&cut, w, buffer, copy);
      tccl_publish(&pacing.counters[w], count);
      /* Only so that the test need not wait for the next poll. */
      tccl_wake((tccl_signal_pad *)engine_of(self)->workspaces[self->rank]);
    }
  }
  for (uint64_t w = 0; !produces && !status && w < windows; w++) {
    while (tccl_consume(&pacing.counters[w]) != pacing.full) tccl_sleep_ns(TCCL_MS_NS / 20);
    if (peeks) copy_window(&cut, w, copy, buffer);
  }
  if (!status) status = await_completion(&pending);
  CHECK_THAT(produces || !peeks || !memcmp(copy, buffer, bytes), "a window was signalled early");
  CHECK_EQUAL(pacing.counters[windows], 0);
  free(pacing.counters);
  free(copy);
  return status;
}
