#include "group/links.h"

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
#include "group/sockets.h"

enum { MAX_STRANGERS = TCCL_MAX_LINKS };

/* A note that its socket had no room for. */
typedef struct unsent {
  struct unsent *next;
  tccl_note note;
  int descriptor;
} unsent;

/* A vacant link's process is 0. */
typedef struct link_state {
  uint64_t process;
  int incoming, outgoing;
  unsent *first, *last;
} link_state;

static struct {
  pthread_mutex_t lock;
  tccl_endpoint own; /* all zeros until this process listens */
  int listener, accept_error;
  link_state links[TCCL_MAX_LINKS];
  /* Accepted, but not yet known by their token. Silent ones make way for newer ones. */
  int strangers[MAX_STRANGERS];
  unsigned next_stranger;
} all = {.lock = PTHREAD_MUTEX_INITIALIZER};

static link_state *find(uint64_t process) {
  for (unsigned l = 0; l < TCCL_MAX_LINKS; l++) {
    if (all.links[l].process == process) return &all.links[l];
  }
  return NULL;
}

static link_state *find_or_add(uint64_t process) {
  link_state *link = find(process);
  if (link) return link;
  link = find(0);
  if (link) *link = (link_state){process, -1, -1};
  return link;
}

static tccl_status listen_locked(void) {
  tccl_endpoint own;
  if (getrandom(&own, sizeof own, 0) != sizeof own) return tccl_system_error("making a token");
  own.process |= 1;
  all.listener = tccl_socket_listen(own.process);
  if (all.listener < 0) return tccl_system_error("listening for links");
  for (unsigned s = 0; s < MAX_STRANGERS; s++) all.strangers[s] = -1;
  all.own = own;
  return TCCL_OK;
}

tccl_status tccl_links_listen(tccl_endpoint *own) {
  pthread_mutex_lock(&all.lock);
  tccl_status status = all.own.process ? TCCL_OK : listen_locked();
  *own = all.own;
  pthread_mutex_unlock(&all.lock);
  return status;
}

static ssize_t send_note(int socket, const tccl_note *note, int descriptor) {
  return tccl_socket_send(socket, note, offsetof(tccl_note, text) + strlen(note->text), descriptor);
}

static ssize_t receive_note(int socket, tccl_note *note, int *descriptor) {
  memset(note, 0, sizeof *note);
  return tccl_socket_receive(socket, note, offsetof(tccl_note, text) + sizeof note->text - 1,
                             descriptor);
}

static tccl_status connect_locked(const tccl_endpoint *peer, tccl_link *link) {
  link_state *state = find_or_add(peer->process);
  if (!state) {
    return tccl_error(TCCL_FAILED, "a process can have links to %d processes at most",
                      TCCL_MAX_LINKS);
  }
  *link = (tccl_link){peer->process, (unsigned)(state - all.links)};
  if (state->outgoing >= 0) return TCCL_OK;

  tccl_note hello = {.kind = TCCL_NOTE_HELLO,
                     .hello = {all.own.process, {peer->token[0], peer->token[1]}}};
  state->outgoing = tccl_socket_connect(peer->process);
  if (state->outgoing >= 0 && send_note(state->outgoing, &hello, -1) >= 0) return TCCL_OK;
  tccl_close(&state->outgoing);
  if (state->incoming < 0) state->process = 0;
  if (errno == ECONNREFUSED || errno == EPIPE || errno == ECONNRESET) return TCCL_OK; /* dead */
  link->process = 0; /* or this process's shortage would read as the peer's death */
  return tccl_system_error("connecting a link");
}

tccl_status tccl_link_connect(const tccl_endpoint *peer, tccl_link *link) {
  pthread_mutex_lock(&all.lock);
  tccl_status status = connect_locked(peer, link);
  pthread_mutex_unlock(&all.lock);
  return status;
}

bool tccl_link_alive(uint64_t process) {
  pthread_mutex_lock(&all.lock);
  bool alive = find(process) != NULL;
  pthread_mutex_unlock(&all.lock);
  return alive;
}

tccl_status tccl_link_heard(uint64_t process, bool *heard) {
  pthread_mutex_lock(&all.lock);
  const link_state *link = find(process);
  *heard = link && link->incoming >= 0;
  int error = all.accept_error;
  pthread_mutex_unlock(&all.lock);
  errno = error;
  return *heard || !error ? TCCL_OK : tccl_system_error("accepting a link");
}

uint64_t tccl_link_process(unsigned index) {
  pthread_mutex_lock(&all.lock);
  uint64_t process = all.links[index].process;
  pthread_mutex_unlock(&all.lock);
  return process;
}

/* True if the note has left, or never will because its process is dead. */
static bool try_to_send(const link_state *link, const tccl_note *note, int descriptor) {
  return send_note(link->outgoing, note, descriptor) >= 0 ||
         (errno != EAGAIN && errno != ETOOMANYREFS && errno != ENOBUFS && errno != ENOMEM);
}

static void drop_first(link_state *link) {
  unsent *first = link->first;
  link->first = first->next;
  tccl_close(&first->descriptor);
  free(first);
}

static void send_backlog(link_state *link) {
  while (link->first && try_to_send(link, &link->first->note, link->first->descriptor)) {
    drop_first(link);
  }
}

/* Without a spare descriptor the note goes bare, and its reader answers that it cannot map it. */
static bool add_to_backlog(link_state *link, const tccl_note *note, int descriptor) {
  unsent *added = malloc(sizeof *added);
  if (!added) return false;
  *added = (unsent){NULL, *note, descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0)};
  *(link->first ? &link->last->next : &link->first) = added;
  link->last = added;
  return true;
}

void tccl_link_send(uint64_t process, const tccl_note *note, int descriptor) {
  for (bool taken = !process; !taken;) {
    pthread_mutex_lock(&all.lock);
    link_state *link = find(process);
    if (link) send_backlog(link);
    taken = !link || (!link->first && try_to_send(link, note, descriptor)) ||
            add_to_backlog(link, note, descriptor);
    pthread_mutex_unlock(&all.lock);
    if (!taken) tccl_sleep_ns(TCCL_MS_NS);
  }
}

static void close_link(link_state *link) {
  tccl_close(&link->incoming);
  tccl_close(&link->outgoing);
  while (link->first) drop_first(link);
  link->process = 0;
}

static void greet(int *stranger) {
  tccl_note note;
  int descriptor = -1;
  if (receive_note(*stranger, &note, &descriptor) < 0 && errno == EAGAIN) return;
  tccl_close(&descriptor);
  bool known =
      note.kind == TCCL_NOTE_HELLO && note.hello.process &&
      !((note.hello.token[0] ^ all.own.token[0]) | (note.hello.token[1] ^ all.own.token[1]));
  link_state *link = known ? find_or_add(note.hello.process) : NULL;
  if (link && link->incoming < 0) {
    link->incoming = *stranger;
    *stranger = -1;
  }
  tccl_close(stranger);
}

/* False if a connection waits that cannot be accepted now. */
static bool admit(bool knocked) {
  pthread_mutex_lock(&all.lock);
  int accepted = knocked ? tccl_socket_accept(all.listener) : -1;
  bool starved = knocked && accepted < 0 && (errno == EMFILE || errno == ENFILE);
  all.accept_error = starved ? errno : 0;
  if (accepted >= 0) {
    int *seat = &all.strangers[all.next_stranger++ % MAX_STRANGERS];
    tccl_close(seat);
    *seat = accepted;
  }
  for (unsigned s = 0; s < MAX_STRANGERS; s++) {
    if (all.strangers[s] >= 0) greet(&all.strangers[s]);
  }
  pthread_mutex_unlock(&all.lock);
  return !starved;
}

/* Whatever a process sent is handled before its death. */
static void serve_link(const tccl_link_handlers *handlers, unsigned index, bool hung_up) {
  pthread_mutex_lock(&all.lock);
  link_state state = all.links[index];
  pthread_mutex_unlock(&all.lock);
  tccl_link link = {state.process, index};
  while (state.incoming >= 0) {
    tccl_note note;
    int descriptor = -1;
    ssize_t bytes = receive_note(state.incoming, &note, &descriptor);
    if (bytes <= 0) {
      hung_up |= bytes == 0 || errno != EAGAIN;
      break;
    }
    handlers->note(link, &note, descriptor);
  }
  if (!hung_up) return;
  handlers->death(link);
  pthread_mutex_lock(&all.lock);
  close_link(&all.links[index]);
  pthread_mutex_unlock(&all.lock);
}

/* poll refuses more entries than the process may have descriptors, so only open ones are listed. */
typedef struct watch_list {
  struct pollfd sockets[1 + MAX_STRANGERS + 2 * TCCL_MAX_LINKS];
  int links[1 + MAX_STRANGERS + 2 * TCCL_MAX_LINKS];
  nfds_t count;
} watch_list;

static void watch(watch_list *list, int socket, int link) {
  if (socket < 0) return;
  list->links[list->count] = link;
  list->sockets[list->count++] = (struct pollfd){socket, POLLIN, 0};
}

void tccl_links_serve(const tccl_link_handlers *handlers, int wait_ms) {
  watch_list list = {.count = 0};
  pthread_mutex_lock(&all.lock);
  watch(&list, all.listener, -1);
  for (unsigned s = 0; s < MAX_STRANGERS; s++) watch(&list, all.strangers[s], -1);
  for (int l = 0; l < TCCL_MAX_LINKS; l++) {
    if (!all.links[l].process) continue;
    send_backlog(&all.links[l]);
    watch(&list, all.links[l].incoming, l);
    watch(&list, all.links[l].outgoing, l);
  }
  pthread_mutex_unlock(&all.lock);

  bool polled = poll(list.sockets, list.count, wait_ms) >= 0;
  if (!admit(!polled || list.sockets[0].revents) || !polled) tccl_sleep_ns(TCCL_MS_NS);
  int last_served = -1;
  for (nfds_t s = 0; s < list.count; s++) {
    int link = list.links[s];
    if (link < 0 || link == last_served || (polled && !list.sockets[s].revents)) continue;
    serve_link(handlers, (unsigned)link, list.sockets[s].revents & (POLLHUP | POLLERR));
    last_served = link;
  }
}

void tccl_links_lock(void) { pthread_mutex_lock(&all.lock); }
void tccl_links_unlock(void) { pthread_mutex_unlock(&all.lock); }

void tccl_links_disown(void) {
  pthread_mutex_unlock(&all.lock);
  if (!all.own.process) return;
  close(all.listener);
  for (unsigned s = 0; s < MAX_STRANGERS; s++) tccl_close(&all.strangers[s]);
  for (unsigned l = 0; l < TCCL_MAX_LINKS; l++) {
    if (all.links[l].process) close_link(&all.links[l]);
  }
  memset(&all, 0, sizeof all);
  pthread_mutex_init(&all.lock, NULL);
}
