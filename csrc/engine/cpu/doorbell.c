/* How the CPU engine waits. The doorbell's lowest bit says that a thread may be asleep on it, and
 * the rest counts rings. */
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "engine/cpu/primitives.h"
#include "engine/cpu/run.h"

enum { SPINS = 400, YIELDS = 40, SLEEP_MS = 20 };

_Thread_local tccl_sleep_hook tccl_after_sleep;

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
}

bool tccl_pause(tccl_backoff *backoff, tccl_signal_pad *own) {
  if (backoff->polls < SPINS + YIELDS) {
    if (backoff->polls++ < SPINS) {
      relax();
    } else {
      sched_yield();
    }
    return false;
  }
  /* The caller polls once more in between: a write that it misses then has rung the bell. */
  if (!backoff->doorbell) {
    backoff->doorbell = atomic_fetch_or(TCCL_ATOMIC(uint32_t, &own->doorbell), 1) | 1;
    return false;
  }
  struct timespec limit = tccl_timespec(SLEEP_MS * TCCL_MS_NS);
  syscall(SYS_futex, &own->doorbell, FUTEX_WAIT, backoff->doorbell, &limit, NULL, 0);
  backoff->doorbell = 0;
  if (tccl_after_sleep.run) tccl_after_sleep.run(tccl_after_sleep.context);
  return true;
}

void tccl_wake(tccl_signal_pad *pad) {
  _Atomic uint32_t *doorbell = TCCL_ATOMIC(uint32_t, &pad->doorbell);
  tccl_fence(); /* the caller's writes before the look for sleepers */
  uint32_t seen = atomic_load_explicit(doorbell, memory_order_relaxed);
  /* If the exchange fails, another ringer has woken them. */
  if (seen & 1 && atomic_compare_exchange_strong(doorbell, &seen, seen + 1)) {
    syscall(SYS_futex, &pad->doorbell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
  }
}
