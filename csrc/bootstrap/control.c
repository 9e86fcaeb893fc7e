#include "bootstrap/control.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "bootstrap/sockets.h"

enum { MAX_UNVERIFIED = TCCL_MAX_PROCESSES };

/* A message that its socket had no room for. */
typedef struct unsent {
  struct unsent *next;
  tccl_control_message message;
  int descriptor;
} unsent;

/* A vacant connection's process is 0. */
typedef struct connection {
  uint64_t process;
  int incoming, outgoing;
  unsent *first, *last;
} connection;

static struct {
  pthread_mutex_t lock;
  tccl_endpoint own; /* all zeros until this process listens */
  int listener, accept_error;
  connection connections[TCCL_MAX_PROCESSES];
  /* Accepted, but not yet known by their token. Silent ones make way for newer ones. */
  int unverified[MAX_UNVERIFIED];
  unsigned next_unverified;
} all = {.lock = PTHREAD_MUTEX_INITIALIZER};

static connection *find(uint64_t process) {
  for (unsigned l = 0; l < TCCL_MAX_PROCESSES; l++) {
    if (all.connections[l].process == process) return &all.connections[l];
  }
  return NULL;
}

static connection *find_or_add(uint64_t process) {
  connection *peer = find(process);
  if (peer) return peer;
  peer = find(0);
  if (peer) *peer = (connection){process, -1, -1};
  return peer;
}

static tccl_status listen_locked(void) {
  tccl_endpoint own;
  if (getrandom(&own, sizeof own, 0) != sizeof own) return tccl_system_error("making a token");
  own.process |= 1;
  all.listener = tccl_socket_listen(own.process);
  if (all.listener < 0) return tccl_system_error("listening for peers");
  for (unsigned s = 0; s < MAX_UNVERIFIED; s++) all.unverified[s] = -1;
  all.own = own;
  return TCCL_OK;
}

tccl_status tccl_control_listen(tccl_endpoint *own) {
  pthread_mutex_lock(&all.lock);
  tccl_status status = all.own.process ? TCCL_OK : listen_locked();
  *own = all.own;
  pthread_mutex_unlock(&all.lock);
  return status;
}

static ssize_t send_message(int socket, const tccl_control_message *message, int descriptor) {
  return tccl_socket_send(socket, message,
                          offsetof(tccl_control_message, text) + strlen(message->text), descriptor);
}

static ssize_t receive_message(int socket, tccl_control_message *message, int *descriptor) {
  memset(message, 0, sizeof *message);
  return tccl_socket_receive(
      socket, message, offsetof(tccl_control_message, text) + sizeof message->text - 1, descriptor);
}

static tccl_status connect_locked(const tccl_endpoint *endpoint, tccl_peer_process *peer) {
  connection *state = find_or_add(endpoint->process);
  if (!state) {
    return tccl_error(TCCL_FAILED, "a process can connect to %d processes at most",
                      TCCL_MAX_PROCESSES);
  }
  *peer = (tccl_peer_process){endpoint->process, (unsigned)(state - all.connections)};
  if (state->outgoing >= 0) return TCCL_OK;

  tccl_control_message hello = {
      .kind = TCCL_CONTROL_HELLO,
      .hello = {all.own.process, {endpoint->token[0], endpoint->token[1]}}};
  state->outgoing = tccl_socket_connect(endpoint->process);
  if (state->outgoing >= 0 && send_message(state->outgoing, &hello, -1) >= 0) return TCCL_OK;
  tccl_close(&state->outgoing);
  if (state->incoming < 0) state->process = 0;
  if (errno == ECONNREFUSED || errno == EPIPE || errno == ECONNRESET) return TCCL_OK; /* dead */
  peer->id = 0; /* or this process's shortage would read as the peer's death */
  return tccl_system_error("connecting to a peer");
}

tccl_status tccl_control_connect(const tccl_endpoint *endpoint, tccl_peer_process *peer) {
  pthread_mutex_lock(&all.lock);
  tccl_status status = connect_locked(endpoint, peer);
  pthread_mutex_unlock(&all.lock);
  return status;
}

bool tccl_process_alive(uint64_t process) {
  pthread_mutex_lock(&all.lock);
  bool alive = find(process) != NULL;
  pthread_mutex_unlock(&all.lock);
  return alive;
}

tccl_status tccl_control_heard(uint64_t process, bool *heard) {
  pthread_mutex_lock(&all.lock);
  const connection *peer = find(process);
  *heard = peer && peer->incoming >= 0;
  int error = all.accept_error;
  pthread_mutex_unlock(&all.lock);
  errno = error;
  return *heard || !error ? TCCL_OK : tccl_system_error("accepting a peer's connection");
}

uint64_t tccl_process_at(unsigned index) {
  pthread_mutex_lock(&all.lock);
  uint64_t process = all.connections[index].process;
  pthread_mutex_unlock(&all.lock);
  return process;
}

/* True if the message has left, or never will because its process is dead. */
static bool try_to_send(const connection *peer, const tccl_control_message *message,
                        int descriptor) {
  return send_message(peer->outgoing, message, descriptor) >= 0 ||
         (errno != EAGAIN && errno != ETOOMANYREFS && errno != ENOBUFS && errno != ENOMEM);
}

static void drop_first(connection *peer) {
  unsent *first = peer->first;
  peer->first = first->next;
  tccl_close(&first->descriptor);
  free(first);
}

static void send_backlog(connection *peer) {
  while (peer->first && try_to_send(peer, &peer->first->message, peer->first->descriptor)) {
    drop_first(peer);
  }
}

/* Without a spare descriptor it goes bare, and its reader answers that it cannot map it. */
static bool add_to_backlog(connection *peer, const tccl_control_message *message, int descriptor) {
  unsent *added = malloc(sizeof *added);
  if (!added) return false;
  *added = (unsent){NULL, *message, descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0)};
  *(peer->first ? &peer->last->next : &peer->first) = added;
  peer->last = added;
  return true;
}

void tccl_control_send(uint64_t process, const tccl_control_message *message, int descriptor) {
  for (bool taken = !process; !taken;) {
    pthread_mutex_lock(&all.lock);
    connection *peer = find(process);
    if (peer) send_backlog(peer);
    taken = !peer || (!peer->first && try_to_send(peer, message, descriptor)) ||
            add_to_backlog(peer, message, descriptor);
    pthread_mutex_unlock(&all.lock);
    if (!taken) tccl_sleep_ns(TCCL_MS_NS);
  }
}

static void close_connection(connection *peer) {
  tccl_close(&peer->incoming);
  tccl_close(&peer->outgoing);
  while (peer->first) drop_first(peer);
  peer->process = 0;
}

static void verify(int *unverified) {
  tccl_control_message message;
  int descriptor = -1;
  if (receive_message(*unverified, &message, &descriptor) < 0 && errno == EAGAIN) return;
  tccl_close(&descriptor);
  bool known =
      message.kind == TCCL_CONTROL_HELLO && message.hello.process &&
      !((message.hello.token[0] ^ all.own.token[0]) | (message.hello.token[1] ^ all.own.token[1]));
  connection *peer = known ? find_or_add(message.hello.process) : NULL;
  if (peer && peer->incoming < 0) {
    peer->incoming = *unverified;
    *unverified = -1;
  }
  tccl_close(unverified);
}

/* False if a connection waits that cannot be accepted now. */
static bool admit(bool pending) {
  pthread_mutex_lock(&all.lock);
  int accepted = pending ? tccl_socket_accept(all.listener) : -1;
  bool starved = pending && accepted < 0 && (errno == EMFILE || errno == ENFILE);
  all.accept_error = starved ? errno : 0;
  if (accepted >= 0) {
    int *slot = &all.unverified[all.next_unverified++ % MAX_UNVERIFIED];
    tccl_close(slot);
    *slot = accepted;
  }
  for (unsigned s = 0; s < MAX_UNVERIFIED; s++) {
    if (all.unverified[s] >= 0) verify(&all.unverified[s]);
  }
  pthread_mutex_unlock(&all.lock);
  return !starved;
}

/* Whatever a process sent is handled before its death. */
static void serve_connection(const tccl_control_handlers *handlers, unsigned index, bool hung_up) {
  pthread_mutex_lock(&all.lock);
  connection state = all.connections[index];
  pthread_mutex_unlock(&all.lock);
  tccl_peer_process peer = {state.process, index};
  while (state.incoming >= 0) {
    tccl_control_message message;
    int descriptor = -1;
    ssize_t bytes = receive_message(state.incoming, &message, &descriptor);
    if (bytes <= 0) {
      hung_up |= bytes == 0 || errno != EAGAIN;
      break;
    }
    handlers->message(peer, &message, descriptor);
  }
  if (!hung_up) return;
  handlers->death(peer);
  pthread_mutex_lock(&all.lock);
  close_connection(&all.connections[index]);
  pthread_mutex_unlock(&all.lock);
}

/* poll refuses more entries than the process may have descriptors, so only open ones are listed. */
typedef struct watch_list {
  struct pollfd sockets[1 + MAX_UNVERIFIED + 2 * TCCL_MAX_PROCESSES];
  int connections[1 + MAX_UNVERIFIED + 2 * TCCL_MAX_PROCESSES];
  nfds_t count;
} watch_list;

static void watch(watch_list *list, int socket, int peer) {
  if (socket < 0) return;
  list->connections[list->count] = peer;
  list->sockets[list->count++] = (struct pollfd){socket, POLLIN, 0};
}

void tccl_control_serve(const tccl_control_handlers *handlers, int wait_ms) {
  watch_list list = {.count = 0};
  pthread_mutex_lock(&all.lock);
  watch(&list, all.listener, -1);
  for (unsigned s = 0; s < MAX_UNVERIFIED; s++) watch(&list, all.unverified[s], -1);
  for (int l = 0; l < TCCL_MAX_PROCESSES; l++) {
    if (!all.connections[l].process) continue;
    send_backlog(&all.connections[l]);
    watch(&list, all.connections[l].incoming, l);
    watch(&list, all.connections[l].outgoing, l);
  }
  pthread_mutex_unlock(&all.lock);

  bool polled = poll(list.sockets, list.count, wait_ms) >= 0;
  if (!admit(!polled || list.sockets[0].revents) || !polled) tccl_sleep_ns(TCCL_MS_NS);
  int last_served = -1;
  for (nfds_t s = 0; s < list.count; s++) {
    int peer = list.connections[s];
    if (peer < 0 || peer == last_served || (polled && !list.sockets[s].revents)) continue;
    serve_connection(handlers, (unsigned)peer, list.sockets[s].revents & (POLLHUP | POLLERR));
    last_served = peer;
  }
}

void tccl_control_lock(void) { pthread_mutex_lock(&all.lock); }
void tccl_control_unlock(void) { pthread_mutex_unlock(&all.lock); }

void tccl_control_disown(void) {
  pthread_mutex_unlock(&all.lock);
  if (!all.own.process) return;
  close(all.listener);
  for (unsigned s = 0; s < MAX_UNVERIFIED; s++) tccl_close(&all.unverified[s]);
  for (unsigned l = 0; l < TCCL_MAX_PROCESSES; l++) {
    if (all.connections[l].process) close_connection(&all.connections[l]);
  }
  memset(&all, 0, sizeof all);
  pthread_mutex_init(&all.lock, NULL);
}
