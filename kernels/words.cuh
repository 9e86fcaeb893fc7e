/* Up to 8 bytes at any address, in the widest accesses it allows. No byte outside is touched. */
#pragma once

#include "kernels/primitives.cuh"

template <typename Part>
TCCL_INLINE uint64_t read_parts(const char *address, unsigned bytes) {
  uint64_t word = 0;
  TCCL_UNROLL
  for (unsigned at = 0; at < sizeof word; at += sizeof(Part)) {
    if (at < bytes) word |= (uint64_t)*(const Part *)(address + at) << (8 * at);
  }
  return word;
}

template <typename Part>
TCCL_INLINE void write_parts(char *address, unsigned bytes, uint64_t word) {
  TCCL_UNROLL
  for (unsigned at = 0; at < sizeof word; at += sizeof(Part)) {
    if (at < bytes) *(Part *)(address + at) = (Part)(word >> (8 * at));
  }
}

/* Calls `access` with a value of the widest type that divides `alignment`. */
template <typename Access>
TCCL_INLINE void with_widest_part(uint64_t alignment, Access access) {
  if (alignment % 8 == 0) {
    access(uint64_t{});
  } else if (alignment % 4 == 0) {
    access(uint32_t{});
  } else if (alignment % 2 == 0) {
    access(uint16_t{});
  } else {
    access(uint8_t{});
  }
}

TCCL_COLD uint64_t read_odd_word(const char *address, unsigned bytes) {
  uint64_t word = 0;
  with_widest_part((uintptr_t)address | bytes,
                   [&](auto part) { word = read_parts<decltype(part)>(address, bytes); });
  return word;
}

TCCL_COLD void write_odd_word(char *address, unsigned bytes, uint64_t word) {
  with_widest_part((uintptr_t)address | bytes,
                   [&](auto part) { write_parts<decltype(part)>(address, bytes, word); });
}

TCCL_INLINE bool is_whole_word(const char *address, unsigned bytes) {
  return __builtin_expect(((uintptr_t)address | bytes) % sizeof(uint64_t) == 0, true);
}

TCCL_INLINE uint64_t tccl_read_word(const char *address, unsigned bytes) {
  return is_whole_word(address, bytes) ? *(const uint64_t *)address : read_odd_word(address, bytes);
}

TCCL_INLINE void tccl_write_word(char *address, unsigned bytes, uint64_t word) {
  if (is_whole_word(address, bytes)) {
    *(uint64_t *)address = word;
  } else {
    write_odd_word(address, bytes, word);
  }
}

/* The 16 bytes that begin `at` % 16 into `a`, and end in `b`. */
TCCL_INLINE uint4 shifted(uint4 a, uint4 b, unsigned at) {
  if (at & 8) a = {a.z, a.w, b.x, b.y}, b = {b.z, b.w};
  if (at & 4) a = {a.y, a.z, a.w, b.x}, b = {b.y};
  unsigned bits = 8 * (at % 4);
  return {__funnelshift_r(a.x, a.y, bits), __funnelshift_r(a.y, a.z, bits),
          __funnelshift_r(a.z, a.w, bits), __funnelshift_r(a.w, b.x, bits)};
}
