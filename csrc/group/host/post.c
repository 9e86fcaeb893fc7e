#include "group/host/post.h"

#include <stdlib.h>

#include "engine/cpu/courier.h"
#include "engine/cpu/primitives.h"
#include "group/describe.h"
#include "group/failure.h"
#include "group/ledger.h"
#include "group/service.h"
#include "group/side.h"

typedef struct batch {
  tccl_completion completion;
  size_t undelivered;
  tccl_parcel parcels[];
} batch;

typedef struct tccl_post_office {
  tccl_side *side;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  tccl_courier courier; /* the worker's */
  struct tccl_parcels posted;
  uint64_t mail; /* whether `posted` has any; the courier polls it without the lock */
  _Atomic size_t open_batches;
  pthread_t worker;
  bool has_worker, closing;
} tccl_post_office;

tccl_status tccl_post_office_create(tccl_group *group) {
  tccl_post_office *office = group->post = calloc(1, sizeof *office);
  if (!office) return tccl_system_error("allocating the queue of messages");
  office->side = &group->sides[TCCL_HOST_SIDE];
  pthread_mutex_init(&office->lock, NULL);
  pthread_cond_init(&office->changed, NULL);
  TAILQ_INIT(&office->posted);
  tccl_courier_init(&office->courier);
  return TCCL_OK;
}

static void complete(tccl_post_office *office, tccl_courier *courier, const char *error) {
  tccl_parcel *parcel = TAILQ_FIRST(&courier->delivered);
  TAILQ_INIT(&courier->delivered);
  for (tccl_parcel *next = NULL; parcel; parcel = next) {
    next = TAILQ_NEXT(parcel, link);
    batch *owner = parcel->owner;
    tccl_failure *failure = &office->side->group->failure;
    /* A receive that merely stands, in case a message should come, has lost nothing. */
    if (error && (parcel->message.send || tccl_is_awaited(&parcel->message) ||
                  tccl_cause_of(failure->verdict) == TCCL_WRONG_SIZE)) {
      failure->ended_host_call = true;
    }
    if (--owner->undelivered) continue;
    owner->completion.done(owner->completion.context, error);
    free(owner);
    office->open_batches--;
  }
}

/* False once the office closes. */
static bool collect_mail(tccl_post_office *office, tccl_courier *courier) {
  pthread_mutex_lock(&office->lock);
  while (tccl_courier_idle(courier) && TAILQ_EMPTY(&office->posted) && !office->closing) {
    pthread_cond_wait(&office->changed, &office->lock);
  }
  for (tccl_parcel *parcel = NULL; (parcel = TAILQ_FIRST(&office->posted));) {
    TAILQ_REMOVE(&office->posted, parcel, link);
    tccl_courier_post(courier, parcel);
  }
  tccl_store_relaxed(&office->mail, 0);
  pthread_mutex_unlock(&office->lock);
  return !tccl_courier_idle(courier);
}

static void *work(void *argument) {
  tccl_post_office *office = argument;
  tccl_courier *courier = &office->courier;
  bool working = true;
  while (collect_mail(office, courier)) {
    tccl_site site = tccl_side_site(office->side);
    working = working && tccl_courier_work(courier, &site, &office->mail);
    complete(office, courier, NULL);
    if (working) continue;
    tccl_courier_give_up(courier);
    complete(office, courier, tccl_group_failure(office->side->group));
  }
  tccl_courier_give_up(courier);
  return NULL;
}

static tccl_status post(tccl_post_office *office, batch *posted) {
  pthread_mutex_lock(&office->lock);
  tccl_status status = office->has_worker
                           ? TCCL_OK
                           : tccl_start_thread(&office->worker, "tccl-messages", work, office);
  if (!status) {
    office->has_worker = true;
    office->open_batches++;
    for (size_t m = 0; m < posted->undelivered; m++) {
      TAILQ_INSERT_TAIL(&office->posted, &posted->parcels[m], link);
    }
    tccl_store_relaxed(&office->mail, 1);
    pthread_cond_signal(&office->changed);
    tccl_wake((tccl_control *)office->side->workspaces[office->side->group->rank]);
  }
  pthread_mutex_unlock(&office->lock);
  if (status) free(posted);
  return status;
}

tccl_status tccl_host_exchange(tccl_group *group, const tccl_message *messages, size_t count,
                               const tccl_completion *completion) {
  TCCL_TRY(tccl_side_ready(&group->sides[TCCL_HOST_SIDE]));
  TCCL_TRY(tccl_check_messages(group, TCCL_HOST, messages, count));
  if (!completion || !completion->done) {
    return tccl_error(TCCL_BAD_ARGUMENT, "completion is NULL, but messages need one");
  }
  if (!count) {
    completion->done(completion->context, NULL);
    return TCCL_OK;
  }
  batch *posted = malloc(sizeof *posted + count * sizeof *posted->parcels);
  if (!posted) return tccl_spread_failure(group, tccl_system_error("posting messages"));
  *posted = (batch){*completion, count};
  for (size_t m = 0; m < count; m++) {
    posted->parcels[m] = (tccl_parcel){.message = messages[m], .owner = posted};
    tccl_remember(group, (tccl_record){TCCL_HOST, true, .message = messages[m]});
    tccl_count_message(group->post->side, &messages[m]);
  }
  return tccl_spread_failure(group, post(group->post, posted));
}

void tccl_post_office_await_all(tccl_group *group) { group->post->courier.all_awaited = true; }

bool tccl_post_office_idle(tccl_group *group) { return !group->post->open_batches; }

void tccl_post_office_destroy(tccl_group *group) {
  tccl_post_office *office = group->post;
  if (!office) return;
  pthread_mutex_lock(&office->lock);
  office->closing = true;
  pthread_cond_signal(&office->changed);
  pthread_mutex_unlock(&office->lock);
  if (office->has_worker) pthread_join(office->worker, NULL);
  free(office);
}
