/* What the tables in tccl.h imply about element types, operators and collectives. */
#pragma once

#include <assert.h>

#include "base/numbers.h"
#include "include/tccl.h"

typedef enum tccl_kind {
  TCCL_KIND_FLOAT,
  TCCL_KIND_INTEGER,
  TCCL_KIND_BOOLEAN,
  TCCL_KIND_OPAQUE,
} tccl_kind;

typedef struct tccl_dtype_traits {
  const char *name;
  size_t bytes;
  tccl_kind kind;
} tccl_dtype_traits;

/* How much of the call's data a buffer holds. */
typedef enum tccl_extent {
  TCCL_NOTHING,
  TCCL_WHOLE,
  TCCL_OWN_BLOCK,
  TCCL_ALL_BLOCKS,
} tccl_extent;

typedef struct tccl_collective_traits {
  tccl_extent input, output;
  bool input_on_root, output_on_root; /* and on no other rank */
  bool reduces;
} tccl_collective_traits;

/* How the engines compute a reduction: bool is uint8 under another operator. */
typedef struct tccl_arithmetic {
  uint8_t dtype, op;
} tccl_arithmetic;

const tccl_dtype_traits *tccl_dtype_of(tccl_dtype dtype);
const tccl_collective_traits *tccl_collective_of(tccl_collective collective);
const char *tccl_collective_name(tccl_collective collective);
const char *tccl_op_name(tccl_op op);

bool tccl_has_root(tccl_collective collective);

/* Whether a paced call signals its output, where the others wait for their input. */
bool tccl_paces_output(tccl_collective collective);

bool tccl_can_reduce(tccl_dtype dtype, tccl_op op);
tccl_arithmetic tccl_arithmetic_of(tccl_dtype dtype, tccl_op op);

/* Whether TMA's own reduction, cp.reduce.async.bulk, computes this with a stated result. */
bool tccl_can_accumulate(tccl_dtype dtype, tccl_op op);

/* Whether it also gives the ordered reduction's bits, in whatever order the terms come. */
bool tccl_accumulates_exactly(tccl_dtype dtype, tccl_op op, unsigned ranks);

/* Whether an element with every bit set is a NaN. */
bool tccl_has_nan(tccl_dtype dtype);

/* The sums that models spend their time on get code of their own. An average is among them where
 * multiplying by the reciprocal is exact. */
TCCL_PURE bool tccl_is_common_sum(tccl_arithmetic arithmetic, unsigned terms) {
  static_assert(TCCL_BFLOAT16 == 0 && TCCL_FLOAT16 == 1 && TCCL_FLOAT32 == 2, "they come first");
  bool sums = arithmetic.op == TCCL_SUM || (arithmetic.op == TCCL_AVG && !(terms & (terms - 1)));
  return sums && arithmetic.dtype <= TCCL_FLOAT32;
}
