/* A set-up that fails on one rank gives every rank the cause. */
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "comm/pair_test.h"
#include "tests/core/support/faults.h"
#include "tests/core/support/team.h"

enum { RANKS = 3, VICTIM = 1 };

/* How far set-up gets before the fault, which `arm` arranges on the victim's thread. */
static unsigned distance;
static void (*arm)(member *self);

static void post_late(member *self, const char *key, char *value) {
  (void)self, (void)key, (void)value;
  tccl_sleep_ns(3 * TCCL_MS_NS);
}

/* Rank 0 is slow, so that the victim has to wait for a living peer after its fault. */
static void arm_victim(member *self) {
  if (self->rank == 0) self->intercept = post_late;
  if (self->rank == VICTIM) arm(self);
}

static const member *set_up(bool forked) {
  doing("the fault comes at %u", distance);
  return run_team((team){RANKS, .forked = forked, .may_fail = true, .prepare = arm_victim});
}

/* False if all ranks have joined. */
static bool failed_alike(const member *members, const char *cause) {
  for (unsigned rank = 0; rank < RANKS; rank++) {
    CHECK_EQUAL(members[rank].status, members[VICTIM].status);
    CHECK_THAT(!strcmp(members[rank].error.chars, members[VICTIM].error.chars),
               "rank %u has \"%s\", and the victim \"%s\"", rank, members[rank].error.chars,
               members[VICTIM].error.chars);
  }
  if (!members->status) return false;
  CHECK_EQUAL(members->status, TCCL_FAILED);
  CHECK_CONTAINS(members->error.chars, "rank 1");
  CHECK_CONTAINS(members->error.chars, cause);
  return true;
}

/* Moves the fault ever later, until set-up ends before it. Returns the failures. */
static unsigned sweep(void (*fault)(member *), bool forked, const char *cause) {
  arm = fault;
  distance = 0;
  while (failed_alike(set_up(forked), cause)) distance++;
  return distance;
}

static void run_out_after_info(member *self, const char *key, char *value) {
  (void)key, (void)value;
  allocations_until_failure = distance + 1;
  self->intercept = NULL;
}

static void run_out_of_memory(member *self) { self->intercept = run_out_after_info; }

TEST(set_up_out_of_memory) { CHECK(sweep(run_out_of_memory, true, "Cannot allocate memory") >= 6); }

static void run_out_of_descriptors(member *self) {
  (void)self;
  int lowest_free = dup(STDERR_FILENO);
  CHECK(lowest_free >= 0 && !close(lowest_free));
  rlim_t limit = (rlim_t)lowest_free + distance;
  CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}));
}

TEST(set_up_out_of_descriptors) {
  CHECK(sweep(run_out_of_descriptors, true, "Too many open files") > 2 * RANKS);
}

static void spoil_output(member *self) {
  (void)self;
  calls_until_wrong_output = distance + 1 < TCCL_PAIR_TEST_CALLS ? distance + 1 : 0;
}

TEST(set_up_with_a_failed_pair_test) {
  CHECK_EQUAL(sweep(spoil_output, false, "data from rank 0 arrived wrong"),
              TCCL_PAIR_TEST_CALLS - 1);
}

static void change_version(member *self, const char *key, char *value) {
  (void)self, (void)key;
  CHECK(!strcmp(value, TCCL_VERSION));
  memcpy(value, "99.0.0", sizeof "99.0.0");
}

static void be_another_version(member *self) { self->intercept = change_version; }

TEST(set_up_with_another_version) {
  arm = be_another_version;
  const member *members = set_up(false);
  for (unsigned rank = 0; rank < RANKS; rank++) {
    CHECK_EQUAL(members[rank].status, TCCL_FAILED);
    CHECK_CONTAINS(members[rank].error.chars, "rank 1 has tccl version 99.0.0");
    CHECK_CONTAINS(members[rank].error.chars, TCCL_VERSION);
  }
}

static void die_when_due(void) {
  if (!--distance) (void)raise(SIGKILL);
}

static void die_after_info(member *self, const char *key, char *value) {
  (void)self, (void)value;
  if (strncmp(key, "card", strlen("card")) != 0) (void)raise(SIGKILL);
}

static void be_killed(member *self) {
  at_own_step = die_when_due;
  if (!distance) self->intercept = die_after_info;
}

TEST(set_up_with_a_killed_rank) {
  const unsigned steps[] = {0, 1, 40, 3000};
  arm = be_killed;
  for (size_t s = 0; s < COUNT_OF(steps); s++) {
    distance = steps[s];
    uint64_t began_ns = tccl_now_ns();
    const member *members = set_up(true);
    CHECK(tccl_now_ns() - began_ns < 5 * TCCL_SECOND_NS);
    for (unsigned rank = 0; rank < RANKS; rank++) {
      if (rank != VICTIM) CHECK_CONTAINS(members[rank].error.chars, "set-up: rank 1 is gone");
    }
  }
}

static void never_come(member *self) {
  if (self->rank == VICTIM) (void)raise(SIGKILL);
}

TEST(set_up_without_a_rank_names_it) {
  const member *members = run_team(
      (team){2, .forked = true, .may_fail = true, .timeout_ms = 100, .prepare = never_come});
  CHECK_CONTAINS(members[0].error.chars, "set-up: timed out after 0.1 s waiting for rank 1");
}

static void find_it_handed_on(member *self) {
  CHECK_ERROR(tccl_group_open(self->group, TCCL_HOST, NULL), TCCL_HANDED_ON, "it has 40 ranks");
  CHECK_ERROR(tccl_group_connect(self->group, 39, 0, NULL), TCCL_HANDED_ON, "it has 40 ranks");
  ((uint64_t *)self->team->context)[self->rank] = tccl_group_id(self->group);
  tccl_group_abort(self->group);
}

TEST(a_group_with_more_ranks_than_a_mask_has_bits_is_handed_on) {
  uint64_t ids[40];
  run_team((team){COUNT_OF(ids), .context = ids, .body = find_it_handed_on});
  for (size_t rank = 0; rank < COUNT_OF(ids); rank++) CHECK(ids[0] && ids[rank] == ids[0]);
}
