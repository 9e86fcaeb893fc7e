#include "tests/core/support/faults.h"

#include <errno.h>
#include <sys/mman.h>

#include "engine/cpu/primitives.h"
#include "engine/cpu/run.h"

void (*at_every_step)(void);
_Thread_local void (*at_own_step)(void);
_Thread_local unsigned allocations_until_failure;
_Thread_local unsigned calls_until_wrong_output;

void TCCL_STEP_HOOK(void) {
  if (at_every_step) at_every_step();
  if (at_own_step) at_own_step();
}

static bool is_due(unsigned *countdown) {
  if (!*countdown) return false;
  return --*countdown == 0;
}

static bool out_of_memory(void) {
  if (!is_due(&allocations_until_failure)) return false;
  errno = ENOMEM;
  return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage): the linker's names. */
#define WRAP(type, name, ...)      \
  type __real_##name(__VA_ARGS__); \
  type __wrap_##name(__VA_ARGS__)

WRAP(void *, calloc, size_t count, size_t bytes) {
  return out_of_memory() ? NULL : __real_calloc(count, bytes);
}

WRAP(void *, aligned_alloc, size_t alignment, size_t bytes) {
  return out_of_memory() ? NULL : __real_aligned_alloc(alignment, bytes);
}

WRAP(void *, mmap, void *at, size_t bytes, int access, int flags, int file, off_t offset) {
  return out_of_memory() ? MAP_FAILED : __real_mmap(at, bytes, access, flags, file, offset);
}

WRAP(bool, tccl_cpu_try, const tccl_launch *launch, const tccl_blocks *blocks,
     const tccl_extras *extras, const tccl_schedule *schedule) {
  bool succeeded = __real_tccl_cpu_try(launch, blocks, extras, schedule);
  if (is_due(&calls_until_wrong_output)) launch->buffers[TCCL_OUTPUT][0] ^= 1;
  return succeeded;
}
/* NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage) */
