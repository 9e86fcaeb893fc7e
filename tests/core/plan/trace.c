#include "tests/core/plan/trace.h"

#include <stdlib.h>

#include "engine/cpu/primitives.h"

#include "engine/protocol/transfer.h"
#include "tests/core/support/team.h"

const planned_call *plan_call(const pattern *what, tccl_budget budget, bool accumulates) {
  static planned_call call;
  static tccl_group group;
  static tccl_scratch scratch;
  call.what = *what;
  call.budget = budget;
  call.element_bytes = accumulates ? sizeof(int32_t) : 1;
  group.ranks = what->ranks;
  group.options.reduction = accumulates ? TCCL_REDUCTION_TMA : TCCL_REDUCTION_ORDERED;
  for (group.rank = 0; group.rank < what->ranks; group.rank++) {
    uint64_t send_counts[TCCL_MAX_RANKS];
    placement at = place(what, group.rank, 0);
    tccl_call made = call_of(what, group.rank, send_counts);
    made.dtype = accumulates ? TCCL_INT32 : TCCL_UINT8;
    made.input = (void *)address_in(CALLER, group.rank, at.input_at * call.element_bytes);
    made.output = (void *)address_in(CALLER, group.rank, at.output_at * call.element_bytes);
    tccl_request *request = &call.requests[group.rank];
    CHECK_OK(tccl_make_request(&group, &made, request));
    tccl_schedule_shape(&request->shape, &budget, &scratch, &call.schedules[group.rank]);
  }
  return &call;
}

typedef struct tccl_mover {
  trace *run;
  route taken;
  uint64_t step;
  bool was_accumulating;
} tccl_mover;

static movement *add_transfer(trace *run, movement added) {
  if (run->count == run->capacity) {
    run->capacity = 2 * run->capacity + 64;
    movement *grown = realloc(run->transfers, run->capacity * sizeof added);
    CHECK(grown);
    run->transfers = grown;
  }
  run->transfers[run->count] = added;
  return &run->transfers[run->count++];
}

static void tccl_drain(tccl_mover *mover) { mover->step++; }

static void record(const tccl_launch *launch, const tccl_cta *cta, tccl_mover *mover,
                   const tccl_transfer *moved, tccl_operation operation) {
  const tccl_entry *entry = moved->entry;
  unsigned rank = launch->site.rank;
  /* Only a staged call's CTAs meet those of the same index on other ranks. */
  uint64_t lane = cta->index + (mover->taken == STAGED ? 0 : rank * (uint64_t)TCCL_MAX_CTAS);
  movement *added =
      add_transfer(mover->run, (movement){rank, cta->index, lane, mover->step, operation,
                                          entry->sources, entry->destinations, moved->bytes});
  for (unsigned i = 0; i < entry->sources + entry->destinations; i++) {
    tccl_region region = moved->program->regions[entry->first_region + i];
    uint64_t address = (uintptr_t)tccl_address(cta, moved, i);
    added->addresses[i] =
        region.buffer == TCCL_STAGING
            ? address_in(STAGING, region.rank, address - (uintptr_t)cta->workspaces[region.rank])
            : address;
  }
}

/* Accumulations commute, so those in a row count as ordered. The copies around them are cut into
 * the same windows, since the checker follows whole ranges. */
static void tccl_move(const tccl_launch *launch, const tccl_cta *cta, tccl_mover *mover,
                      const tccl_transfer *moved, tccl_operation operation) {
  mover->step += mover->was_accumulating && operation == TCCL_ACCUMULATE;
  mover->was_accumulating = operation == TCCL_ACCUMULATE;
  uint64_t most = mover->taken == ACCUMULATING ? moved->program->window : moved->bytes;
  tccl_transfer piece = *moved;
  for (uint64_t done = 0; done < moved->bytes; done += most) {
    piece.position = moved->position + done;
    piece.bytes = tccl_min(most, moved->bytes - done);
    record(launch, cta, mover, &piece, operation);
  }
}

#include "engine/protocol/bulk.h"

static void trace_bulk(const planned_call *call, unsigned rank, route taken, trace *run) {
  static tccl_state state;
  static tccl_control own;
  static tccl_control others;
  static uint64_t epoch;
  /* No round waits, since every peer seems far ahead. */
  if (!epoch) memset(own.progress, 0x7f, sizeof own.progress);

  const tccl_schedule *schedule = &call->schedules[rank];
  tccl_launch launch = call->requests[rank].launch;
  launch.site = (tccl_site){&state, .rank = (uint8_t)rank, .ranks = (uint8_t)call->what.ranks};
  launch.signature.ctas = (uint16_t)schedule->ctas;
  tccl_cta cta = {.epoch = ++epoch};
  uint32_t rounds = 0;
  for (unsigned r = 0; r < call->what.ranks; r++) {
    const tccl_request *peer = &call->requests[r];
    uint64_t skipped = r == rank ? 0 : peer->blocks.send_offsets[rank];
    cta.workspaces[r] = (char *)(r == rank ? &own : &others);
    cta.buffers[r][TCCL_INPUT] = peer->launch.buffers[TCCL_INPUT] + skipped;
    cta.buffers[r][TCCL_OUTPUT] = peer->launch.buffers[TCCL_OUTPUT];
    rounds = (uint32_t)tccl_max(rounds, call->schedules[r].staged.rounds);
  }
  if (taken == ACCUMULATING && !schedule->accumulates) taken = DIRECT;
  for (cta.index = 0; cta.index < schedule->ctas; cta.index++) {
    tccl_mover mover = {run, taken};
    if (taken == ACCUMULATING) {
      tccl_run_accumulating(&launch, &cta, &mover, &schedule->accumulating);
      continue;
    }
    tccl_run_rounds(&launch, &cta, &mover, taken == STAGED ? &schedule->staged : &schedule->direct,
                    taken == STAGED ? rounds : 1);
  }
}

static uint64_t one_shot_address(const planned_call *call, unsigned rank, tccl_region region,
                                 uint64_t bytes) {
  if (region.buffer == TCCL_INBOX || region.buffer == TCCL_RELAY) {
    CHECK(region.offset < call->what.ranks &&
          bytes <= TCCL_ONE_SHOT_BYTES / call->schedules[rank].shots);
    uint64_t half = region.buffer == TCCL_RELAY ? TCCL_RELAY_BYTES : 0;
    return address_in(INBOX, region.rank, (uint64_t)region.offset * TCCL_ONE_SHOT_BYTES + half);
  }
  CHECK(region.rank == rank && region.buffer != TCCL_STAGING);
  return (uintptr_t)call->requests[rank].launch.buffers[region.buffer] + region.offset;
}

/* The engine delivers a shard by going through the bundle that it sent to the owner again. */
static uint64_t place_of_delivery(const tccl_schedule *schedule, const tccl_entry *entry) {
  const tccl_region *ends = &schedule->inboxed.regions[entry->first_region];
  const tccl_bundles *sent = &schedule->waybill.sent;
  uint64_t place = 0;
  unsigned b = 0;
  for (; b < sent->count && sent->bundles[b].ranks != tccl_rank_bit((unsigned)ends[0].offset);
       b++) {
    place += sent->bundles[b].bytes;
  }
  CHECK(b < sent->count && sent->bundles[b].bytes == entry->bytes);
  CHECK_EQUAL(sent->bundles[b].output_offset, ends[1].offset);
  return place;
}

/* Only a thread's own words are ordered, and a word's thread follows from its place in its phase.
 */
static void trace_shots(const planned_call *call, unsigned rank, trace *run) {
  const tccl_schedule *schedule = &call->schedules[rank];
  const tccl_program *program = &schedule->inboxed;
  uint64_t places[3] = {0};
  for (unsigned e = 0; e < program->entry_count; e++) {
    const tccl_entry *entry = &program->entries[e];
    CHECK(entry->phase == TCCL_COMBINE ? schedule->shots == 2 || entry->destinations == 1
                                       : entry->sources == 1);
    if (entry->phase == TCCL_DELIVER) places[entry->phase] = place_of_delivery(schedule, entry);
    movement *added = add_transfer(
        run, (movement){rank, 0, address_in(CALLER, rank, places[entry->phase]), entry->phase,
                        entry->operation, entry->sources, entry->destinations, entry->bytes});
    places[entry->phase] += entry->bytes;
    for (unsigned i = 0; i < entry->sources + entry->destinations; i++) {
      added->addresses[i] =
          one_shot_address(call, rank, program->regions[entry->first_region + i], entry->bytes);
    }
  }
}

trace trace_call(const planned_call *call, route taken) {
  trace run = {0};
  for (unsigned rank = 0; rank < call->what.ranks; rank++) {
    if (shots_of(taken)) {
      trace_shots(call, rank, &run);
    } else {
      trace_bulk(call, rank, taken, &run);
    }
  }
  return run;
}
