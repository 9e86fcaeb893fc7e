#pragma once

#include <stdint.h>
#include <time.h>

#define TCCL_MS_NS 1000000ULL
#define TCCL_SECOND_NS 1000000000ULL

static inline uint64_t tccl_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * TCCL_SECOND_NS + (uint64_t)now.tv_nsec;
}

static inline struct timespec tccl_timespec(uint64_t ns) {
  return (struct timespec){(time_t)(ns / TCCL_SECOND_NS), (long)(ns % TCCL_SECOND_NS)};
}

static inline void tccl_sleep_ns(uint64_t ns) {
  struct timespec span = tccl_timespec(ns);
  nanosleep(&span, NULL);
}
