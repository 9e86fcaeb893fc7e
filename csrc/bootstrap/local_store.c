#include "bootstrap/local_store.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

typedef struct tccl_stored {
  SLIST_ENTRY(tccl_stored) link;
  size_t bytes;
  char value_then_key[];
} tccl_stored;

static bool set(void *context, const char *key, const void *value, size_t bytes) {
  tccl_local_store *store = context;
  size_t key_bytes = strlen(key) + 1;
  tccl_stored *added = malloc(sizeof *added + bytes + key_bytes);
  if (!added) return false;
  added->bytes = bytes;
  memcpy(added->value_then_key, value, bytes);
  memcpy(added->value_then_key + bytes, key, key_bytes);
  pthread_mutex_lock(&store->lock);
  SLIST_INSERT_HEAD(&store->newest_first, added, link);
  pthread_mutex_unlock(&store->lock);
  return true;
}

static bool get(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
  tccl_local_store *store = context;
  const tccl_stored *found = NULL;
  pthread_mutex_lock(&store->lock);
  SLIST_FOREACH(found, &store->newest_first, link) {
    if (!strcmp(found->value_then_key + found->bytes, key)) break;
  }
  pthread_mutex_unlock(&store->lock);
  *bytes = found ? found->bytes : 0;
  if (found) memcpy(value, found->value_then_key, tccl_min(capacity, found->bytes));
  return found || !store->broken;
}

tccl_store tccl_local_store_open(tccl_local_store *store) {
  pthread_mutex_init(&store->lock, NULL);
  return (tccl_store){store, set, get};
}

void tccl_local_store_close(tccl_local_store *store) {
  for (tccl_stored *first = NULL; (first = SLIST_FIRST(&store->newest_first)); free(first)) {
    SLIST_REMOVE_HEAD(&store->newest_first, link);
  }
}
