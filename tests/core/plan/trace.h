/* Lowered programs, run on addresses that hold no data: every transfer of every rank, and what
 * orders it. Bulk programs go through the protocol's own loops. */
#pragma once

#include "comm/request.h"
#include "tests/core/support/pattern.h"

typedef enum route { ONE_SHOT, DIRECT, ACCUMULATING, STAGED, TWO_SHOT } route;

static inline unsigned shots_of(route taken) { return taken == TWO_SHOT ? 2 : taken == ONE_SHOT; }

static inline bool accumulates(const tccl_schedule *schedule) {
  return schedule->algorithm == TCCL_ALGORITHM_TMA_REDUCE;
}

const tccl_program *program_of(const tccl_schedule *schedule, route taken);

/* A call on all ranks. Its elements are int32 if it may accumulate, and bytes otherwise. */
typedef struct planned_call {
  pattern what;
  tccl_budget budget;
  uint64_t element_bytes;
  tccl_request requests[TCCL_MAX_RANKS];
  tccl_schedule schedules[TCCL_MAX_RANKS];
} planned_call;

/* It lasts until the next. */
const planned_call *plan_call(const pattern *what, tccl_budget budget, bool accumulating);

/* An address is an area, a rank and an offset. */
typedef enum area { CALLER = 1, STAGING, LL_BUFFER } area;

static inline uint64_t address_in(area kind, unsigned rank, uint64_t offset) {
  return ((uint64_t)kind << 46 | (uint64_t)rank << 42) + offset;
}
static inline area area_of(uint64_t address) { return (area)(address >> 46); }
static inline unsigned owner_of(uint64_t address) { return address >> 42 & 15; }

/* One transfer is ordered before another if it has the same lane and an earlier step. */
typedef struct movement {
  unsigned rank, cta;
  uint64_t lane, step;
  tccl_operation operation;
  unsigned sources, destinations;
  uint64_t bytes;
  uint64_t addresses[2 * TCCL_MAX_RANKS];
} movement;

typedef struct trace {
  movement *transfers;
  size_t count, capacity;
} trace;

/* Free its transfers. */
trace trace_call(const planned_call *call, route taken);

/* Checks that the transfers compute the collective, and that no two unordered ones conflict. */
void check_trace(const planned_call *call, route taken, const trace *run);
