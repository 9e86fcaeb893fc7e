#include "comm/engines.h"

#include "comm/pair_test.h"
#include "engine/trim.h"

tccl_status tccl_engines_create(tccl_engines *engines) {
  const tccl_options *options = &engines->member->options;
  tccl_failure *failure = engines->failure;
  uint64_t first_epoch = tccl_max((uint64_t)options->first_epoch, TCCL_PAIR_TEST_CALLS);
  tccl_engine_config config = {.bootstrap = failure->bootstrap,
                               .history = &failure->history,
                               .budget = tccl_budget_of(options),
                               .policy = tccl_policy_of(options),
                               .gate = (tccl_gate)options->gate,
                               .share_limit_bytes = (uint64_t)options->share_limit_mib << 20,
                               .start_epoch = first_epoch - TCCL_PAIR_TEST_CALLS,
                               .exit_after_ns = failure->patience_ns,
                               .uncollected_replay = failure->callbacks->uncollected_replay};
  pthread_mutex_init(&engines->set_up_lock, NULL);
  TCCL_TRY(tccl_cpu_engine_create(&config, &engines->of[TCCL_CPU_ENGINE]));
  return tccl_cuda_engine_create(&config, &engines->of[TCCL_CUDA_ENGINE]);
}

/* A TCCL_HANDED_ON from below says only that tccl cannot serve. It becomes a failure where nothing
 * may take the work instead. */
static tccl_status apply_fallback(const tccl_engines *engines, tccl_status status) {
  bool forbidden = engines->member->options.fallback == TCCL_FALLBACK_ERROR;
  bool local = engines->failure->bootstrap->local;
  if (status == TCCL_HANDED_ON && (forbidden || local)) {
    tccl_text cause = {""};
    tccl_append(&cause, "%s%s", tccl_last_error(),
                local ? "" : ", and fallback=error (TCCL_FALLBACK) forbids handing it on");
    status = tccl_common_error(cause.chars);
  }
  return tccl_spread_failure(engines->failure, status);
}

/* If `status` says so, hands on that engine, and with the CPU engine the whole group. */
static tccl_status hand_on(tccl_engines *engines, tccl_engine_kind kind, tccl_status status) {
  status = apply_fallback(engines, status);
  if (status != TCCL_HANDED_ON) return status;
  if (!engines->member->rank) {
    tccl_log("%s: handed on to NCCL%s: %s", engines->failure->bootstrap->name,
             kind == TCCL_CPU_ENGINE ? " (gloo for CPU tensors)" : "", tccl_last_error());
  }
  for (unsigned e = kind; e < TCCL_ENGINE_COUNT; e++) {
    tccl_append(&engines->handed_on[e], "%s", tccl_last_error());
    engines->states[e] = TCCL_ENGINE_HANDED_ON;
  }
  return TCCL_OK;
}

static tccl_status open_engine(tccl_engines *engines, int device, void *stream) {
  tccl_engine_kind kind = tccl_engine_for(device);
  tccl_engine *engine = engines->of[kind];
  if (kind == TCCL_CUDA_ENGINE && engines->without_cuda) {
    return tccl_error(TCCL_HANDED_ON, "rank %u has a tccl that was built without a CUDA toolkit",
                      tccl_lowest_rank(engines->without_cuda));
  }
  TCCL_TRY(engine->ops->open(engine, device, stream));
  TCCL_TRY(tccl_test_pairs(engine, engines->member));
  tccl_tunings_apply(&engines->tunings, engine);
  engines->states[kind] = TCCL_ENGINE_OPEN;
  return TCCL_OK;
}

tccl_status tccl_engines_start(tccl_engines *engines, tccl_status rendezvous) {
  return hand_on(engines, TCCL_CPU_ENGINE,
                 rendezvous ? rendezvous : open_engine(engines, TCCL_HOST, NULL));
}

tccl_status tccl_engines_ready(tccl_engines *engines, tccl_engine_kind kind) {
  const char *name = engines->failure->bootstrap->name;
  TCCL_TRY(tccl_collect_failure(engines->failure));
  tccl_note_call(engines->failure);
  switch (engines->states[kind]) {
    case TCCL_ENGINE_OPEN:
      return TCCL_OK;
    case TCCL_ENGINE_HANDED_ON:
      return tccl_error(TCCL_HANDED_ON, "%s", engines->handed_on[kind].chars);
    case TCCL_ENGINE_SUSPENDED:
      return tccl_error(TCCL_BAD_ARGUMENT, "%s is suspended; resume it first", name);
    default:
      return tccl_error(TCCL_BAD_ARGUMENT, "%s has not been opened for a CUDA device", name);
  }
}

static tccl_status check_device(const tccl_engines *engines, int device) {
  int own = tccl_engine_device(engines->of[tccl_engine_for(device)]);
  TCCL_REQUIRE(own == TCCL_HOST || own == device,
               "the tensor is on cuda:%d, but this rank of %s uses cuda:%d", device,
               engines->failure->bootstrap->name, own);
  return TCCL_OK;
}

static tccl_status open_locked(tccl_engines *engines, int device, void *stream) {
  TCCL_TRY(tccl_collect_failure(engines->failure));
  if (engines->states[TCCL_CUDA_ENGINE] != TCCL_ENGINE_CLOSED) return TCCL_OK;
  TCCL_TRY(check_device(engines, device));
  return hand_on(engines, TCCL_CUDA_ENGINE, open_engine(engines, device, stream));
}

tccl_status tccl_engines_open(tccl_engines *engines, int device, void *stream) {
  if (engines->states[tccl_engine_for(device)] == TCCL_ENGINE_CLOSED) {
    pthread_mutex_lock(&engines->set_up_lock);
    tccl_status status = open_locked(engines, device, stream);
    pthread_mutex_unlock(&engines->set_up_lock);
    TCCL_TRY(status);
  }
  TCCL_TRY(tccl_engines_ready(engines, tccl_engine_for(device)));
  return check_device(engines, device);
}

static tccl_status connect_locked(tccl_engines *engines, unsigned peer, int device, void *stream) {
  static atomic_flag said = ATOMIC_FLAG_INIT;
  tccl_engine *engine = engines->of[TCCL_CUDA_ENGINE];
  int state = engines->states[TCCL_CUDA_ENGINE];
  if (state == TCCL_ENGINE_SUSPENDED) return tccl_engines_ready(engines, TCCL_CUDA_ENGINE);
  TCCL_TRY(check_device(engines, device));
  tccl_status status = apply_fallback(engines, engine->ops->connect(engine, peer, device, stream));
  if (status == TCCL_HANDED_ON && engines->member->rank <= peer && state == TCCL_ENGINE_CLOSED &&
      !atomic_flag_test_and_set(&said)) {
    tccl_log("%s: some messages are handed on to NCCL: %s", engines->failure->bootstrap->name,
             tccl_last_error());
  }
  return status;
}

static tccl_status connect_gpus(tccl_engines *engines, int peer, int device, void *stream) {
  /* The rendezvous has then shown that no pair is served. */
  if (engines->without_cuda || !engines->failure->bootstrap->connected) {
    return tccl_engines_open(engines, device, stream);
  }
  tccl_engine *engine = engines->of[TCCL_CUDA_ENGINE];
  TCCL_TRY(tccl_collect_failure(engines->failure));
  TCCL_TRY(tccl_check_peer(engines->member, peer));
  if (tccl_engine_device(engine) == device && engine->mapped & tccl_rank_bit((unsigned)peer)) {
    return TCCL_OK;
  }
  pthread_mutex_lock(&engines->set_up_lock);
  tccl_status status = connect_locked(engines, (unsigned)peer, device, stream);
  pthread_mutex_unlock(&engines->set_up_lock);
  return status;
}

tccl_status tccl_engines_connect(tccl_engines *engines, int peer, int device, void *stream) {
  if (device == TCCL_HOST) return tccl_engines_ready(engines, TCCL_CPU_ENGINE);
  tccl_status status = connect_gpus(engines, peer, device, stream);
  if (status == TCCL_HANDED_ON) tccl_trim_note_foreign_message();
  return status;
}

bool tccl_engines_idle(tccl_engines *engines, bool with_messages, tccl_host_wait *wait) {
  return tccl_engine_idle(engines->of[TCCL_CPU_ENGINE], with_messages) &&
         (tccl_engine_idle(engines->of[TCCL_CUDA_ENGINE], with_messages) ||
          (wait && tccl_outlasts_failure(wait)));
}

tccl_status tccl_engines_synchronize(tccl_engines *engines) {
  tccl_host_wait wait = {.bootstrap = engines->failure->bootstrap};
  while (!tccl_engines_idle(engines, false, &wait)) tccl_wait_a_little(&wait);
  return tccl_spread_failure(engines->failure, tccl_wait_status(&wait));
}

/* Calls are refused while it changes either way. */
tccl_status tccl_engines_suspend(tccl_engines *engines, bool resumes) {
  tccl_engine *engine = engines->of[TCCL_CUDA_ENGINE];
  _Atomic int *state = &engines->states[TCCL_CUDA_ENGINE];
  tccl_status status = TCCL_OK;
  pthread_mutex_lock(&engines->set_up_lock);
  if (*state == (resumes ? TCCL_ENGINE_SUSPENDED : TCCL_ENGINE_OPEN)) {
    status = resumes ? tccl_collect_failure(engines->failure) : tccl_engines_synchronize(engines);
    if (!status) *state = TCCL_ENGINE_SUSPENDED;
    if (!status) status = (resumes ? engine->ops->resume : engine->ops->suspend)(engine);
    if (status == (resumes ? TCCL_OK : TCCL_BAD_ARGUMENT)) *state = TCCL_ENGINE_OPEN;
  }
  pthread_mutex_unlock(&engines->set_up_lock);
  return tccl_spread_failure(engines->failure, status);
}
