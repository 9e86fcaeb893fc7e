/* Seeded random numbers. The state is any 64-bit seed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef uint64_t dice;

static inline uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  return bits ^ bits >> 31;
}

static inline uint64_t roll(dice *state) { return scramble(*state += 0x9e3779b97f4a7c15ULL); }

static inline unsigned roll_below(dice *state, uint64_t limit) {
  return limit ? (unsigned)(roll(state) % limit) : 0;
}

static inline bool one_in(dice *state, unsigned odds) { return !roll_below(state, odds); }

/* Below 2^bits. Each magnitude is as likely as any other, and round sizes are common. */
static inline uint64_t roll_size(dice *state, unsigned bits) {
  unsigned magnitude = roll_below(state, bits + 1);
  uint64_t size = roll(state) & ((1ULL << magnitude) - 1);
  return size > 32 && one_in(state, 3) ? size & ~31ULL : size;
}
