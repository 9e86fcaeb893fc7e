/* This process's own control socket takes messages only from the same user with the right token. */
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "bootstrap/sockets.h"
#include "tests/core/support/trial.h"

enum { NOBODY = 65534, PATIENCE_MS = 10000 };

typedef struct visit {
  struct sockaddr_un address;
  socklen_t address_bytes;
  tccl_control_message hello, failure;
} visit;

/* With the right token, and a message that fails this rank if it is taken. */
static visit plan_visit(const member *self) {
  tccl_endpoint own;
  CHECK_OK(tccl_control_listen(&own));
  visit plan = {
      .address_bytes = sizeof plan.address,
      .hello = {TCCL_CONTROL_HELLO, .hello = {~own.process, {own.token[0], own.token[1]}}},
      .failure = {TCCL_CONTROL_FAILED, .key = tccl_group_id(self->group), .text = "a visitor"}};
  int probe = tccl_socket_connect(own.process);
  CHECK(!getpeername(probe, (struct sockaddr *)&plan.address, &plan.address_bytes));
  tccl_close(&probe);
  return plan;
}

/* The sends may find the connection dropped already. */
static int pay_visit(const visit *plan) {
  int visitor = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  CHECK(visitor >= 0);
  CHECK(!connect(visitor, (const struct sockaddr *)&plan->address, plan->address_bytes));
  tccl_socket_send(visitor, &plan->hello, sizeof plan->hello, -1);
  tccl_socket_send(visitor, &plan->failure, sizeof plan->failure, -1);
  return visitor;
}

static void check_dropped(const visit *plan) {
  struct pollfd visitor = {pay_visit(plan)};
  CHECK(poll(&visitor, 1, PATIENCE_MS) == 1 && visitor.revents & POLLHUP);
  tccl_close(&visitor.fd);
}

TEST(a_process_connects_to_64_processes_at_most) {
  tccl_endpoint own;
  tccl_peer_process process;
  CHECK_OK(tccl_control_listen(&own));
  /* Sockets of this test stand in for the peers. */
  for (uint64_t peer = 1; peer <= TCCL_MAX_PROCESSES + 1; peer++) {
    tccl_endpoint other = {own.process + 2 * peer};
    CHECK(tccl_socket_listen(other.process) >= 0);
    tccl_status status = tccl_control_connect(&other, &process);
    CHECK_EQUAL(status, peer <= TCCL_MAX_PROCESSES ? TCCL_OK : TCCL_FAILED);
  }
  CHECK_CONTAINS(tccl_last_error(), "connect to 64 processes at most");
}

TEST(messages_wait_in_order_for_a_peer_that_reads_nothing) {
  enum { MESSAGES = 3000 };
  tccl_endpoint own;
  tccl_peer_process process;
  CHECK_OK(tccl_control_listen(&own));
  tccl_endpoint other = {own.process + 2};
  int listener = tccl_socket_listen(other.process);
  CHECK_OK(tccl_control_connect(&other, &process));
  for (uint32_t n = 1; n <= MESSAGES; n++) {
    tccl_control_send(other.process, &(tccl_control_message){.slot = n},
                      n % 100 ? -1 : STDERR_FILENO);
  }
  int reader = tccl_socket_accept(listener);
  for (uint32_t n = 0; n <= MESSAGES; n++) {
    tccl_control_message message;
    int descriptor = -1;
    if (!poll(&(struct pollfd){reader, POLLIN}, 1, 0)) tccl_control_serve(NULL, 0);
    CHECK(tccl_socket_receive(reader, &message, sizeof message, &descriptor) > 0);
    CHECK(!n || (message.slot == n && (descriptor >= 0) == (n % 100 == 0)));
    tccl_close(&descriptor);
  }
}

static void check_unchanged(const member *self) {
  meet(self);
  CHECK_OK(run_trial(self, &(trial){even_pattern(TCCL_ALL_REDUCE, 2, 5000)}));
}

static void visit_without_token(member *self) {
  visit plan = plan_visit(self);
  plan.hello.hello.token[self->rank] ^= 1;
  check_dropped(&plan);
  plan.hello = plan.failure;
  check_dropped(&plan);
  check_unchanged(self);
}

TEST(a_link_without_the_token_is_dropped) { run_team((team){2, .body = visit_without_token}); }

static void visit_as_nobody(member *self) {
  if (self->rank == 0) {
    visit plan = plan_visit(self);
    pid_t child = fork();
    if (!child) {
      CHECK(!setuid(NOBODY));
      check_dropped(&plan);
      _exit(0);
    }
    int ending = 0;
    CHECK(waitpid(child, &ending, 0) == child && !ending);
  }
  check_unchanged(self);
}

TEST(a_link_from_another_user_is_dropped) {
  if (geteuid()) skip("only root can become another user");
  run_team((team){2, .body = visit_as_nobody});
}

static void visit_with_token(member *self) {
  visit plan = plan_visit(self);
  int visitor = pay_visit(&plan);
  for (unsigned ms = 0; ms < PATIENCE_MS && !tccl_group_check(self->group); ms++) {
    tccl_sleep_ns(TCCL_MS_NS);
  }
  CHECK_ERROR(tccl_group_check(self->group), TCCL_FAILED, "a visitor");
  tccl_close(&visitor);
}

TEST(a_link_with_the_token_is_heard) { run_team((team){1, .body = visit_with_token}); }
