#include "group/release.h"

#include "base/clock.h"
#include "group/cuda/side.h"
#include "group/mapper.h"
#include "group/sharing.h"
#include "memory/registry.h"
#include "memory/segments.h"

/* The allocator may need the memory at once, and ranks tend to free at the same time. */
#define ALLOCATION_LINGER_NS (10 * TCCL_MS_NS)
/* Peers unmap pieces without their applications' help, so only a stalled one takes this long. */
#define MAPPING_LINGER_NS (200 * TCCL_MS_NS)

/* The longest that an allocator takes between two releases of one run. */
#define SAME_RUN_NS (50 * TCCL_MS_NS)

void tccl_report_closed(tccl_import_key key) {
  tccl_note note = {.kind = TCCL_NOTE_CLOSED, .slot = key.slot, .generation = key.generation};
  tccl_link_send(key.process, &note, -1);
}

void tccl_memory_trim(void) {
  bool closed = tccl_cuda_free_remains();
  closed |= tccl_imports_trim(tccl_report_closed);
  if (closed) tccl_mapper_post((tccl_link){0}, &(tccl_note){.kind = TCCL_NOTE_TRIMMED}, -1);
}

void tccl_memory_trim_if_idle(void) {
  if (tccl_cuda_all_idle(TCCL_HOST)) tccl_memory_trim();
}

/* Returns how long to wait for the holders. */
static uint64_t retire(int device, tccl_range range) {
  uint64_t linger_ns = 0;
  for (tccl_segment segment; tccl_segment_retire(device, range, &segment);) {
    if (!segment.holders) continue;
    bool whole = segment.kind == TCCL_MEMORY_ALLOCATION;
    /* An allocator frees in stream order, so a call on this memory may not even have begun. */
    if (whole) segment.driver->synchronize(device);
    tccl_void_grants(segment.slot, segment.generation);
    /* Through the mapping thread, so that it follows every offer of the segment. */
    tccl_note note = {.kind = TCCL_NOTE_RELEASE,
                      .slot = segment.slot,
                      .generation = segment.generation,
                      .holders = segment.holders};
    tccl_mapper_post((tccl_link){0}, &note, -1);
    linger_ns = whole ? ALLOCATION_LINGER_NS : MAPPING_LINGER_NS;
  }
  return linger_ns;
}

/* An allocator that empties its cache releases segment after segment. Peers that have let one wait
 * run out are not trimming, so the rest of that run does not wait for them again. */
static _Thread_local struct {
  int device;
  tccl_range range;
  uint64_t released_ns;
} waited_in_vain;

void tccl_memory_release(int device, const void *address, size_t bytes) {
  tccl_range range = tccl_range_at(address, bytes);
  bool hopeless = tccl_now_ns() - waited_in_vain.released_ns < SAME_RUN_NS &&
                  tccl_segments_linger(waited_in_vain.device, waited_in_vain.range);
  /* cudaFree is about to wait for this device anyway, which makes this a safe place to close. */
  bool trims = tccl_registry_remove(device, range);
  uint64_t linger_ns = retire(device, range);
  uint64_t until_ns = hopeless ? 0 : tccl_now_ns() + linger_ns;
  bool held = true;
  for (;; tccl_sleep_ns(TCCL_MS_NS / 10)) {
    held = tccl_segments_linger(device, range);
    bool over = !held || tccl_now_ns() >= until_ns;
    if (trims && tccl_cuda_all_idle(device)) tccl_memory_trim();
    if (over) break;
  }
  if (!hopeless && !(held && linger_ns)) return;
  if (!hopeless) {
    waited_in_vain.device = device;
    waited_in_vain.range = range;
  }
  waited_in_vain.released_ns = tccl_now_ns();
}
