/* Registered memory goes from staged to direct, and back when it is released. */
#include <stdlib.h>

#include "base/clock.h"
#include "memory/registry.h"
#include "tests/core/support/trial.h"

enum { ARENA_BYTES = 300 << 10, PATIENCE_MS = 10000 };

static void reduce_in(const member *self, char *arena, uint64_t seed) {
  trial test = {even_pattern(TCCL_ALL_REDUCE, self->team->ranks, 500), TCCL_INT32, .seed = seed};
  CHECK_OK(run_trial_in(self, &test, arena + 1024 * (seed % 8)));
}

static void share_and_release(member *self) {
  char *arena = malloc(ARENA_BYTES);
  for (uint64_t life = 0; life < 3; life++) {
    tccl_memory_register(TCCL_HOST, arena, ARENA_BYTES, TCCL_MEMORY_ALLOCATION);
    for (unsigned ms = 0; counter(self, "paths.direct.calls") == life; ms++) {
      CHECK(ms < PATIENCE_MS);
      reduce_in(self, arena, ms);
      tccl_sleep_ns(TCCL_MS_NS);
    }
    CHECK_EQUAL(counter(self, "staged_because.first_use.calls"), life + 1);
    CHECK(counter(self, "memory.mapped_bytes") >= ARENA_BYTES);
    meet(self);
    tccl_memory_release(TCCL_HOST, arena, ARENA_BYTES);
    for (unsigned ms = 0; counter(self, "memory.shared_segments"); ms++) {
      CHECK(ms < PATIENCE_MS);
      tccl_memory_trim();
      tccl_sleep_ns(TCCL_MS_NS);
    }
    CHECK_EQUAL(counter(self, "memory.mapped_segments"), 0);
    meet(self);
  }
  free(arena);
}

TEST(memory_at_the_same_address_is_shared_anew) {
  run_team((team){3, "path=direct", .body = share_and_release});
}

/* Like CUDA at its strictest: one mapping of an address at a time. */
static _Atomic bool is_open;

static tccl_status open_once(int device, const tccl_handle *handle, char **base) {
  if (atomic_exchange(&is_open, true)) return tccl_error(TCCL_FAILED, "already mapped");
  return tccl_host_driver.open_allocation(device, handle, base);
}

static void close_once(int device, void *base) {
  (void)device, (void)base;
  is_open = false;
}

/* Only rank 0's memory is registered, so its counters decide for both. */
static void reduce_until(const member *self, char *arena, const char *name) {
  static _Atomic bool reached;
  uint64_t before = counter(self, name);
  for (unsigned ms = 0; !ms || !reached; ms++) {
    CHECK(ms < PATIENCE_MS);
    reduce_in(self, arena, ms);
    if (self->rank == 0) reached = counter(self, name) > before;
    tccl_sleep_ns(TCCL_MS_NS);
    meet(self);
  }
  meet(self);
}

static void reuse_an_open_address(member *self) {
  tccl_driver *strict = self->team->context;
  engine_of(self)->memory.driver = strict;
  char *arena = malloc(ARENA_BYTES);
  bool owns = self->rank == 0;
  meet(self);
  if (owns) tccl_memory_register(TCCL_HOST, arena, ARENA_BYTES, TCCL_MEMORY_ALLOCATION);
  reduce_until(self, arena, "paths.direct.calls");
  /* A release would trim for both ranks, since they share a process. */
  if (owns) tccl_registry_remove(TCCL_HOST, tccl_range_at(arena, ARENA_BYTES));
  if (owns) tccl_memory_release(TCCL_HOST, arena, ARENA_BYTES);
  if (owns) tccl_memory_register(TCCL_HOST, arena, ARENA_BYTES, TCCL_MEMORY_ALLOCATION);
  reduce_until(self, arena, "staged_because.refused.calls");
  if (!owns) tccl_memory_trim();
  reduce_until(self, arena, "paths.direct.calls");
  if (owns) tccl_memory_release(TCCL_HOST, arena, ARENA_BYTES);
  free(arena);
}

TEST(a_refused_allocation_is_offered_again_after_a_trim) {
  static tccl_driver strict;
  strict = tccl_host_driver;
  strict.open_allocation = open_once;
  strict.close_allocation = close_once;
  run_team((team){2, "path=direct", .context = &strict, .body = reuse_an_open_address});
}

static void release_many(member *self) {
  enum { ARENAS = 40 };
  char *arenas[ARENAS];
  for (unsigned a = 0; a < ARENAS; a++) {
    arenas[a] = malloc(ARENA_BYTES);
    if (!self->rank)
      tccl_memory_register(TCCL_HOST, arenas[a], ARENA_BYTES, TCCL_MEMORY_ALLOCATION);
    reduce_until(self, arenas[a], "paths.direct.calls");
  }
  unsigned lingered = 0;
  for (unsigned a = 0; !self->rank && a < ARENAS; a++) {
    /* Or the release would trim for both ranks, since they share a process. */
    tccl_registry_remove(TCCL_HOST, tccl_range_at(arenas[a], ARENA_BYTES));
    uint64_t began_ns = tccl_now_ns();
    tccl_memory_release(TCCL_HOST, arenas[a], ARENA_BYTES);
    lingered += tccl_now_ns() - began_ns >= 10 * TCCL_MS_NS;
  }
  CHECK_THAT(self->rank || (lingered >= 1 && lingered < ARENAS / 4), "%u lingered", lingered);
  meet(self);
  for (unsigned a = 0; a < ARENAS; a++) free(arenas[a]);
}

TEST(a_run_of_releases_waits_once_for_a_peer_that_does_not_trim) {
  run_team((team){2, "path=direct", .body = release_many});
}

static void exceed_the_limit(member *self) {
  const size_t bytes = 2 << 20;
  char *arena = calloc(1, bytes);
  if (self->rank == 0) tccl_memory_register(TCCL_HOST, arena, bytes, TCCL_MEMORY_ALLOCATION);
  for (unsigned call = 0; call < 4; call++) reduce_in(self, arena, call);
  CHECK_EQUAL(counter(self, "staged_because.limit.calls"), self->rank == 0 ? 3 : 0);
  CHECK_EQUAL(counter(self, "staged_because.peer.calls"), self->rank == 0 ? 0 : 4);
  tccl_memory_release(TCCL_HOST, arena, bytes);
  free(arena);
}

TEST(memory_past_the_limit_stays_staged) {
  run_team((team){2, "path=direct share_limit_mib=1", .body = exceed_the_limit});
}
