/* Finds the write behind each read, and from that what each output byte is made of. */
#include <stdlib.h>

#include "memory/registry.h"
#include "tests/core/plan/trace.h"
#include "tests/core/support/harness.h"

/* A transfer's uses are consecutive, as its addresses are. */
typedef struct use {
  tccl_range range;
  const movement *by;
  struct use *first;
  bool writes, overwritten;
  const struct use *earlier; /* the last write before it, or NULL for the caller's data */
} use;

/* The addresses of the caller's data that make a byte, in the order in which they are combined. */
typedef struct terms {
  unsigned count;
  uint64_t addresses[TCCL_MAX_RANKS];
} terms;

static tccl_range buffer_of(const planned_call *call, unsigned rank, tccl_buffer buffer) {
  placement at = place(&call->what, rank, 0);
  uint64_t begin = buffer == TCCL_INPUT ? at.input_at : at.output_at;
  uint64_t end = begin + (buffer == TCCL_INPUT ? at.inputs : at.outputs);
  return (tccl_range){address_in(CALLER, rank, begin * call->element_bytes),
                      address_in(CALLER, rank, end * call->element_bytes)};
}

typedef struct checker {
  const planned_call *call;
  route taken;
  tccl_range buffers[TCCL_MAX_RANKS][2];
  uint64_t written_bytes[TCCL_MAX_RANKS];
} checker;

static void check_bounds(const checker *check, const use *one) {
  unsigned owner = owner_of(one->range.begin);
  bool own = owner == one->by->rank;
  CHECK(owner < check->call->what.ranks && one->range.begin < one->range.end);
  if (area_of(one->range.begin) == LL_BUFFER) {
    CHECK(one->writes != own);
  } else if (area_of(one->range.begin) == STAGING) {
    CHECK(check->taken == STAGED && (own || !one->writes));
    CHECK(one->range.end <= address_in(STAGING, owner, check->call->budget.staging_bytes));
    CHECK(one->by->bytes <= check->call->budget.window_limit);
  } else {
    CHECK(own || check->taken == DIRECT || check->taken == ACCUMULATING);
    CHECK(!one->writes || tccl_contains(check->buffers[owner][TCCL_OUTPUT], one->range));
  }
  if (one->by->operation != TCCL_ACCUMULATE) return;
  CHECK(own || !one->writes);
  CHECK_EQUAL(one->by->bytes % TCCL_BULK_ALIGNMENT, 0);
}

static void relate(const checker *check, use *a, use *b) {
  if (!a->writes && !b->writes) return;
  if (a->by == b->by) {
    CHECK(a->writes != b->writes && a->range.begin == b->range.begin);
    return;
  }
  use *before = a->by->step < b->by->step ? a : b;
  use *after = before == a ? b : a;
  bool polled = area_of(a->range.begin) == LL_BUFFER && !after->writes;
  bool same_words = !shots_of(check->taken) || a->range.begin == b->range.begin;
  CHECK_THAT(a->by->step != b->by->step && same_words && (polled || a->by->lane == b->by->lane),
             "CTA %u of rank %u and CTA %u of rank %u conflict at %#" PRIx64, a->by->cta,
             a->by->rank, b->by->cta, b->by->rank, b->range.begin);
  if (!before->writes) return;
  if (!after->earlier || after->earlier->by->step < before->by->step) after->earlier = before;
  if (!after->writes || area_of(a->range.begin) != CALLER) return;
  CHECK_THAT(after->by->operation == TCCL_ACCUMULATE, "an output byte is written twice");
  before->overwritten = true;
}

/* NOLINTNEXTLINE(misc-no-recursion): each step goes to an earlier transfer. */
static void add_terms(const checker *check, const use *one, bool as_read, terms *sum) {
  if (!as_read) {
    if (one->by->operation == TCCL_ACCUMULATE) add_terms(check, one, true, sum);
    unsigned sources = one->by->operation == TCCL_REDUCE_IN_ORDER ? one->by->sources : 1;
    for (unsigned s = 0; s < sources; s++) add_terms(check, &one->first[s], true, sum);
  } else if (one->earlier) {
    CHECK(!memcmp(&one->earlier->range, &one->range, sizeof one->range));
    add_terms(check, one->earlier, false, sum);
  } else {
    CHECK_THAT(tccl_contains(check->buffers[owner_of(one->range.begin)][TCCL_INPUT], one->range),
               "rank %u reads %#" PRIx64 ", which nobody wrote", one->by->rank, one->range.begin);
    CHECK(sum->count < TCCL_MAX_RANKS);
    sum->addresses[sum->count++] = one->range.begin;
  }
}

static int compare_words(const void *a, const void *b) {
  return (*(const uint64_t *)a > *(const uint64_t *)b) -
         (*(const uint64_t *)a < *(const uint64_t *)b);
}

static int compare_uses(const void *a, const void *b) {
  return compare_words(&(*(use *const *)a)->range.begin, &(*(use *const *)b)->range.begin);
}

static void check_result(checker *check, const use *write) {
  unsigned rank = owner_of(write->range.begin);
  uint64_t element_bytes = check->call->element_bytes;
  uint64_t offset = write->range.begin - check->buffers[rank][TCCL_OUTPUT].begin;
  CHECK_EQUAL((offset | write->by->bytes) % element_bytes, 0);
  origin from = origin_of(&check->call->what, rank, offset / element_bytes);
  CHECK(write->by->bytes <= from.length * element_bytes);

  terms sum = {0};
  add_terms(check, write, false, &sum);
  if (accumulates(&check->call->schedules[write->by->rank]) && check->taken == ACCUMULATING) {
    qsort(sum.addresses, sum.count, sizeof *sum.addresses, compare_words);
  }
  CHECK_EQUAL(sum.count, from.ranks);
  for (unsigned t = 0; t < sum.count; t++) {
    CHECK_EQUAL(sum.addresses[t],
                check->buffers[from.first + t][TCCL_INPUT].begin + from.index * element_bytes);
  }
  check->written_bytes[rank] += write->by->bytes;
}

/* An input that lies in place is its own result, unless it is reduced with others. */
static void check_coverage(const checker *check, unsigned rank) {
  const pattern *what = &check->call->what;
  tccl_range input = check->buffers[rank][TCCL_INPUT];
  tccl_range output = check->buffers[rank][TCCL_OUTPUT];
  uint64_t kept_bytes = 0;
  if (tccl_overlap(input, output) && !(reduces(what->collective) && what->ranks > 1)) {
    kept_bytes = tccl_min(input.end, output.end) - tccl_max(input.begin, output.begin);
  }
  CHECK_EQUAL(check->written_bytes[rank], output.end - output.begin - kept_bytes);
}

static size_t list_uses(const trace *run, use *uses) {
  size_t count = 0;
  for (const movement *by = run->transfers; by != run->transfers + run->count; by++) {
    use *first = &uses[count];
    for (unsigned i = 0; i < by->sources + by->destinations; i++) {
      tccl_range range = {by->addresses[i], by->addresses[i] + by->bytes};
      uses[count++] = (use){range, by, first, .writes = i >= by->sources};
    }
  }
  return count;
}

void check_trace(const planned_call *call, route taken, const trace *run) {
  checker check = {call, taken};
  for (unsigned rank = 0; rank < call->what.ranks; rank++) {
    check.buffers[rank][TCCL_INPUT] = buffer_of(call, rank, TCCL_INPUT);
    check.buffers[rank][TCCL_OUTPUT] = buffer_of(call, rank, TCCL_OUTPUT);
  }
  size_t most = 1;
  for (size_t t = 0; t < run->count; t++) {
    most += run->transfers[t].sources + run->transfers[t].destinations;
  }
  use *uses = malloc(most * sizeof *uses);
  use **sorted = (use **)malloc(most * sizeof *sorted);
  CHECK(uses && sorted);
  size_t count = list_uses(run, uses);
  CHECK(count < most);
  for (size_t u = 0; u < count; u++) sorted[u] = &uses[u];
  qsort((void *)sorted, count, sizeof *sorted, compare_uses);

  for (size_t u = 0; u < count; u++) {
    check_bounds(&check, sorted[u]);
    for (size_t v = u + 1; v < count && sorted[v]->range.begin < sorted[u]->range.end; v++) {
      relate(&check, sorted[u], sorted[v]);
    }
  }
  for (const use *one = uses; one < uses + count; one++) {
    bool is_result = one->writes && !one->overwritten && area_of(one->range.begin) == CALLER;
    if (is_result) check_result(&check, one);
  }
  for (unsigned rank = 0; rank < call->what.ranks; rank++) check_coverage(&check, rank);
  free((void *)sorted);
  free(uses);
}
