/* The threads' reduction, for any element type and operator. Only its innermost loop is
 * specialised, so that a few kernels serve all calls and set-up can load them all. */
#pragma once

#include <string.h>

#include <type_traits>

#include "kernels/primitives.cuh"

#include "device/arithmetic.h"

template <tccl_dtype dtype>
struct Number;

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types. */
#define TCCL_NUMBER(NAME, name, stored, type, kind)                                            \
  template <>                                                                                  \
  struct Number<TCCL_##NAME> {                                                                 \
    using Stored = stored;                                                                     \
    using Sum = type;                                                                          \
    static constexpr tccl_dtype dtype = TCCL_##NAME;                                           \
    static constexpr bool has_bits = TCCL_KIND_##kind == TCCL_KIND_INTEGER;                    \
    TCCL_INLINE Sum widen(Stored value) { return tccl_widen_##name(value); }                   \
    TCCL_INLINE Sum scale(Sum term, double factor) { return tccl_scale_##name(term, factor); } \
    TCCL_INLINE Sum reduce(tccl_op op, Sum a, Sum b) { return tccl_reduce_##name(op, a, b); }  \
    TCCL_INLINE Stored narrow(Sum sum) { return tccl_narrow_##name(sum); }                     \
  };
/* NOLINTEND(bugprone-macro-parentheses) */
TCCL_NUMBER_TYPES(TCCL_NUMBER)

template <typename N, typename Vector>
struct Sums {
  /* NOLINTNEXTLINE(bugprone-sizeof-expression): a vector may be one element. */
  static constexpr unsigned width = sizeof(Vector) / sizeof(typename N::Stored);
  typename N::Sum values[width];
};

template <typename N, tccl_op op, typename Vector>
TCCL_INLINE Sums<N, Vector> widen(Vector vector, const double *factor) {
  Sums<N, Vector> sums;
  typename N::Stored stored[Sums<N, Vector>::width];
  uint32_t words[sizeof vector / sizeof(uint32_t)];
  memcpy(stored, &vector, sizeof vector);
  memcpy(words, &vector, sizeof vector);
  TCCL_UNROLL
  for (unsigned i = 0; i < sums.width; i++) {
    if constexpr (N::dtype == TCCL_BFLOAT16) { /* one instruction, where the half takes two */
      sums.values[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      sums.values[i] = N::widen(stored[i]);
    }
    if (op == TCCL_PREMUL_SUM) sums.values[i] = N::scale(sums.values[i], *factor);
  }
  return sums;
}

template <typename N, typename Vector>
TCCL_INLINE Vector narrow(const Sums<N, Vector> &sums) {
  Vector vector;
  if constexpr (N::dtype == TCCL_BFLOAT16 || N::dtype == TCCL_FLOAT16) {
    uint32_t words[sizeof vector / sizeof(uint32_t)];
    TCCL_UNROLL
    for (unsigned i = 0; i < sums.width; i += 2) {
      words[i / 2] = N::dtype == TCCL_BFLOAT16
                         ? tccl_narrow_bfloat16_pair(sums.values[i], sums.values[i + 1])
                         : tccl_narrow_float16_pair(sums.values[i], sums.values[i + 1]);
    }
    memcpy(&vector, words, sizeof vector);
  } else {
    memcpy(&vector, sums.values, sizeof vector);
  }
  return vector;
}

template <typename N, tccl_op op, typename Vector>
TCCL_INLINE void reduce_into(Sums<N, Vector> &sums, Vector term, const double *factor) {
  Sums<N, Vector> next = widen<N, op>(term, factor);
  TCCL_UNROLL
  for (unsigned i = 0; i < sums.width; i++)
    sums.values[i] = N::reduce(op, sums.values[i], next.values[i]);
}

/* A row of vectors for each rank. A thread reduces some of its columns into row 0. */
template <typename Vector>
struct Terms {
  Vector *table;
  unsigned rows, row_stride;
  unsigned first_column, column_stride, columns;
  const double *factors; /* by row */
};

template <typename N, tccl_op op, typename Vector>
TCCL_INLINE void reduce_columns(const Terms<Vector> &terms) {
#pragma unroll 1
  for (unsigned column = terms.first_column; column < terms.columns;
       column += terms.column_stride) {
    Sums<N, Vector> sums = widen<N, op>(terms.table[column], terms.factors);
#pragma unroll 1
    for (unsigned row = 1; row < terms.rows; row++) {
      reduce_into<N, op>(sums, terms.table[row * terms.row_stride + column], &terms.factors[row]);
    }
    TCCL_UNROLL
    for (auto &sum : sums.values) sum = op == TCCL_AVG ? sum / (typename N::Sum)terms.rows : sum;
    terms.table[column] = narrow(sums);
  }
}

/* Element by element, since wide sums of a whole vector would not fit the registers. */
template <typename Integer, typename Vector>
TCCL_INLINE void average_integers(const Terms<Vector> &terms) {
  TCCL_ROLLED
  for (unsigned column = terms.first_column; column < terms.columns;
       column += terms.column_stride) {
    TCCL_ROLLED
    for (unsigned at = 0; at < sizeof(Vector); at += sizeof(Integer)) {
      tccl_wide_sum sum = {};
      Integer element = 0;
      TCCL_ROLLED
      for (unsigned row = 0; row < terms.rows; row++) {
        memcpy(&element, (char *)&terms.table[row * terms.row_stride + column] + at,
               sizeof element);
        tccl_add_wide(&sum, (uint64_t)element, std::is_signed_v<Integer>);
      }
      element = (Integer)tccl_divide_wide(sum, terms.rows);
      memcpy((char *)&terms.table[column] + at, &element, sizeof element);
    }
  }
}

template <typename N, tccl_op op, typename Vector>
TCCL_INLINE void reduce_if_defined(const Terms<Vector> &terms) {
  if constexpr (N::has_bits && op == TCCL_AVG) {
    average_integers<typename N::Stored>(terms);
  } else if constexpr (N::has_bits || op < TCCL_BAND) {
    reduce_columns<N, op>(terms);
  }
}

template <typename N, typename Vector>
TCCL_INLINE void reduce_numbers(unsigned op, const Terms<Vector> &terms) {
#define TCCL_OP_CASE(OP)                    \
  case TCCL_##OP:                           \
    reduce_if_defined<N, TCCL_##OP>(terms); \
    break;
  switch (op) {
    TCCL_OPS(TCCL_OP_CASE)
    default:
      break;
  }
}

template <typename Vector>
TCCL_INLINE void reduce_terms(tccl_arithmetic arithmetic, const Terms<Vector> &terms) {
#define TCCL_DTYPE_CASE(NAME, ...)                             \
  case TCCL_##NAME:                                            \
    reduce_numbers<Number<TCCL_##NAME>>(arithmetic.op, terms); \
    break;
  switch (arithmetic.dtype) {
    TCCL_NUMBER_TYPES(TCCL_DTYPE_CASE)
    default:
      break;
  }
}

TCCL_INLINE float common_sum_scale(tccl_arithmetic arithmetic, unsigned terms) {
  return arithmetic.op == TCCL_AVG ? __frcp_rn((float)terms) : 1;
}

/* (term(0) + ... + term(count - 1)) * scale */
template <tccl_dtype dtype, unsigned count, typename Term>
TCCL_INLINE auto common_sum(float scale, Term term) {
  using N = Number<dtype>;
  auto sums = widen<N, TCCL_SUM>(term(0), nullptr);
  TCCL_UNROLL
  for (unsigned t = 1; t < count; t++) reduce_into<N, TCCL_SUM>(sums, term(t), nullptr);
  TCCL_UNROLL
  for (float &sum : sums.values) sum *= scale;
  return narrow(sums);
}
