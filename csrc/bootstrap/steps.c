#include "bootstrap/steps.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* The version comes first in every release, so that any two can name each other. */
typedef struct posting {
  char version[32];
  char error[512];
  char record[TCCL_MAX_RECORD_BYTES];
} posting;

static tccl_text key_of(const tccl_step *step, unsigned rank) {
  tccl_text key = {""};
  tccl_append(&key, "%s/%" PRIx64 "/%u", step->name, step->bootstrap->key, rank);
  return key;
}

static char *record_of(const tccl_step *step, unsigned rank) {
  return (char *)step->records + rank * step->record_bytes;
}

static tccl_status fail_on_store(void) {
  return tccl_error(TCCL_FAILED, "the store cannot be reached");
}

/* 0 if there is none. */
static tccl_status get_word(const tccl_step *step, const char *name, uint64_t number,
                            uint64_t *word) {
  const tccl_store *store = &step->bootstrap->store;
  tccl_text key = {""};
  tccl_append(&key, "%s/%" PRIx64, name, number);
  *word = 0;
  bool reached = store->get(store->context, key.chars, word, sizeof *word, &(size_t){0});
  return reached ? TCCL_OK : fail_on_store();
}

static tccl_status set_word(const tccl_step *step, const char *name, uint64_t number,
                            uint64_t word) {
  const tccl_store *store = &step->bootstrap->store;
  tccl_text key = {""};
  tccl_append(&key, "%s/%" PRIx64, name, number);
  return store->set(store->context, key.chars, &word, sizeof word) ? TCCL_OK : fail_on_store();
}

static tccl_status ask_for_key(tccl_step *step, uint64_t nonce) {
  tccl_bootstrap *bootstrap = step->bootstrap;
  tccl_host_wait wait = {.bootstrap = bootstrap};
  TCCL_TRY(set_word(step, "hello", bootstrap->rank, nonce));
  for (;;) {
    TCCL_TRY(get_word(step, "welcome", nonce, &bootstrap->key));
    if (bootstrap->key) return TCCL_OK;
    if (step->watch) step->watch(step, NULL);
    TCCL_TRY(tccl_await_set_up(&wait, tccl_rank_bit(0), 0));
  }
}

/* The nonce is read first. A rank that has already gone on to its next set-up has posted by then,
 * and so is not given this key again. */
static tccl_status welcome(const tccl_step *step, unsigned rank, uint64_t *answered, bool *posted) {
  const tccl_store *store = &step->bootstrap->store;
  uint64_t nonce = 0;
  size_t bytes = 0;
  TCCL_TRY(get_word(step, "hello", rank, &nonce));
  if (!store->get(store->context, key_of(step, rank).chars, &(char){0}, 1, &bytes)) {
    return fail_on_store();
  }
  *posted = bytes != 0;
  if (*posted || !nonce || nonce == *answered) return TCCL_OK;
  *answered = nonce;
  return set_word(step, "welcome", nonce, step->bootstrap->key);
}

static tccl_status welcome_all(tccl_step *step, uint64_t *answered) {
  const uint64_t has_posted = 2; /* nonces are odd */
  tccl_bootstrap *bootstrap = step->bootstrap;
  tccl_host_wait wait = {.bootstrap = bootstrap};
  for (;;) {
    uint32_t awaited = 0;
    unsigned lowest = 0;
    for (unsigned rank = bootstrap->ranks - 1; rank; rank--) {
      bool posted = answered[rank] == has_posted;
      if (!posted) TCCL_TRY(welcome(step, rank, &answered[rank], &posted));
      if (posted) answered[rank] = has_posted;
      if (!posted) lowest = rank;
      if (!posted && rank < TCCL_MAX_RANKS) awaited |= tccl_rank_bit(rank);
    }
    if (!lowest) return TCCL_OK;
    if (step->watch) step->watch(step, NULL);
    TCCL_TRY(tccl_await_set_up(&wait, bootstrap->ranks > TCCL_MAX_RANKS ? 0 : awaited, lowest));
  }
}

static tccl_status lead(tccl_step *step) {
  uint64_t *answered = calloc(step->bootstrap->ranks, sizeof *answered);
  if (!answered) return tccl_system_error("allocating the list of ranks");
  tccl_status status = welcome_all(step, answered);
  free(answered);
  return status;
}

tccl_status tccl_post_first(tccl_step *step, tccl_status own) {
  tccl_bootstrap *bootstrap = step->bootstrap;
  tccl_text trouble = {""};
  tccl_append(&trouble, "%s", tccl_last_error());
  uint64_t nonce = 0;
  if (getrandom(&nonce, sizeof nonce, 0) < 0) return tccl_system_error("making a key");
  nonce |= 1;
  if (bootstrap->rank) {
    TCCL_TRY(ask_for_key(step, nonce));
  } else {
    bootstrap->key = nonce;
  }
  TCCL_TRY(tccl_post(step, own ? tccl_error(own, "%s", trouble.chars) : TCCL_OK));
  return bootstrap->rank ? TCCL_OK : lead(step);
}

tccl_status tccl_post(const tccl_step *step, tccl_status own) {
  const tccl_store *store = &step->bootstrap->store;
  posting posted = {.version = TCCL_VERSION};
  if (own) (void)snprintf(posted.error, sizeof posted.error, "%s", tccl_last_error());
  if (step->records)
    memcpy(posted.record, record_of(step, step->bootstrap->rank), step->record_bytes);
  tccl_text key = key_of(step, step->bootstrap->rank);
  return store->set(store->context, key.chars, &posted, sizeof posted) ? TCCL_OK : fail_on_store();
}

/* Takes the record, or else puts the rank's trouble into words. */
static void accept_posting(tccl_step *step, unsigned rank, posting *read, tccl_text *trouble) {
  read->version[sizeof read->version - 1] = read->error[sizeof read->error - 1] = '\0';
  if (strcmp(read->version, TCCL_VERSION) != 0) {
    tccl_append(trouble, "set-up: rank %u has tccl version %s, but rank %u has %s", rank,
                read->version, step->bootstrap->rank, TCCL_VERSION);
  } else if (*read->error) {
    tccl_append(trouble, "set-up failed on rank %u: %s", rank, read->error);
  } else {
    if (step->records) memcpy(record_of(step, rank), read->record, step->record_bytes);
    if (step->watch) step->watch(step, &rank);
  }
}

tccl_status tccl_collect(tccl_step *step, uint32_t ranks) {
  const tccl_store *store = &step->bootstrap->store;
  tccl_host_wait wait = {.bootstrap = step->bootstrap};
  /* Every record is waited for, so that all ranks name the same one: the lowest in trouble. */
  unsigned troubled = TCCL_MAX_RANKS;
  tccl_text trouble = {""};
  for (;;) {
    TCCL_FOR_RANKS(rank, ranks) {
      posting read = {.version = ""};
      size_t bytes = 0;
      if (!store->get(store->context, key_of(step, rank).chars, &read, sizeof read, &bytes)) {
        return *trouble.chars ? tccl_common_error(trouble.chars) : fail_on_store();
      }
      if (!bytes) continue;
      ranks &= ~tccl_rank_bit(rank);
      tccl_text found = {""};
      accept_posting(step, rank, &read, &found);
      if (!*found.chars || rank > troubled) continue;
      troubled = rank;
      trouble = found;
    }
    if (!ranks) return *trouble.chars ? tccl_common_error(trouble.chars) : TCCL_OK;
    if (step->watch) step->watch(step, NULL);
    TCCL_TRY(tccl_await_set_up(&wait, ranks, 0));
  }
}

tccl_status tccl_exchange_records(tccl_step *step, tccl_status own) {
  TCCL_TRY(tccl_post(step, own));
  return tccl_collect(step, tccl_all_ranks(step->bootstrap->ranks));
}
