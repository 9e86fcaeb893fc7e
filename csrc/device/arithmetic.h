/* The arithmetic of one element, the same on both engines. Compile it without fused multiply-add.
 *
 * For each number type `name`:
 *   tccl_widen_name   stored value -> accumulator
 *   tccl_scale_name   PREMUL_SUM's term
 *   tccl_reduce_name    accumulator and term -> accumulator
 *   tccl_narrow_name  accumulator -> stored value, rounded to nearest even
 */
#pragma once

#include <math.h>

#include "include/tccl.h"

#ifdef __CUDACC__
#include "kernels/halves.cuh"
#else
#include "engine/cpu/halves.h"
#endif

#define TCCL_NO_CONVERSION(name, stored, accumulated)                       \
  TCCL_INLINE accumulated tccl_widen_##name(stored value) { return value; } \
  TCCL_INLINE stored tccl_narrow_##name(accumulated value) { return value; }

TCCL_NO_CONVERSION(float32, float, float)
TCCL_NO_CONVERSION(float64, double, double)

/* MIN and MAX pass a NaN on, and put -0 below +0. */
#define TCCL_ARITHMETIC_FLOAT(name, stored, type)                                              \
  TCCL_INLINE type tccl_scale_##name(type term, double factor) { return term * (type)factor; } \
  TCCL_INLINE type tccl_reduce_##name(tccl_op op, type a, type b) {                            \
    switch (op) {                                                                              \
      case TCCL_PRODUCT:                                                                       \
        return a * b;                                                                          \
      case TCCL_MIN:                                                                           \
        return isnan(a) || a < b || (a == b && signbit(a)) ? a : b;                            \
      case TCCL_MAX:                                                                           \
        return isnan(a) || a > b || (a == b && signbit(b)) ? a : b;                            \
      default:                                                                                 \
        return a + b;                                                                          \
    }                                                                                          \
  }

/* Sums and products go through uint64_t, where overflow is defined to wrap. */
#define TCCL_ARITHMETIC_INTEGER(name, stored, type)                 \
  TCCL_NO_CONVERSION(name, stored, type)                            \
  TCCL_INLINE type tccl_scale_##name(type term, double factor) {    \
    return (type)((uint64_t)term * (uint64_t)(int64_t)factor);      \
  }                                                                 \
  TCCL_INLINE type tccl_reduce_##name(tccl_op op, type a, type b) { \
    switch (op) {                                                   \
      case TCCL_PRODUCT:                                            \
        return (type)((uint64_t)a * (uint64_t)b);                   \
      case TCCL_MIN:                                                \
        return (type)(a < b ? a : b);                               \
      case TCCL_MAX:                                                \
        return (type)(a > b ? a : b);                               \
      case TCCL_BAND:                                               \
        return (type)(a & b);                                       \
      case TCCL_BOR:                                                \
        return (type)(a | b);                                       \
      case TCCL_BXOR:                                               \
        return (type)(a ^ b);                                       \
      default:                                                      \
        return (type)((uint64_t)a + (uint64_t)b);                   \
    }                                                               \
  }

#define TCCL_ARITHMETIC(NAME, name, stored, type, kind) TCCL_ARITHMETIC_##kind(name, stored, type)

TCCL_NUMBER_TYPES(TCCL_ARITHMETIC)

/* The exact sum of the integers that AVG divides: high * 2^32 + low. Start it as all zeros. */
typedef struct tccl_wide_sum {
  int64_t high;
  uint64_t low;
} tccl_wide_sum;

/* A signed `term` is given with its sign extended. */
TCCL_INLINE void tccl_add_wide(tccl_wide_sum *sum, uint64_t term, bool is_signed) {
  sum->high += is_signed ? (int64_t)term >> 32 : (int64_t)(term >> 32);
  sum->low += (uint32_t)term;
}

/* Truncates towards zero. The quotient fits the terms' type. */
TCCL_INLINE uint64_t tccl_divide_wide(tccl_wide_sum sum, unsigned terms) {
  int64_t high = sum.high + (int64_t)(sum.low >> 32);
  uint32_t low = (uint32_t)sum.low;
  bool negative = high < 0;
  uint64_t upper = negative ? (uint64_t)-high - (low != 0) : (uint64_t)high;
  /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a group has a rank. */
  uint64_t lower = upper % terms << 32 | (negative ? 0 - low : low);
  uint64_t magnitude = (upper / terms << 32) + lower / terms;
  return negative ? 0 - magnitude : magnitude;
}
