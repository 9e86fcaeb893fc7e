/* The promised arithmetic, one element at a time. It shares no code with the engines. An element
 * is its bits, at the low end of a word. */
#pragma once

#include "include/tccl.h"

double decode_float(tccl_dtype dtype, uint64_t element);
uint64_t encode_float(tccl_dtype dtype, double value);

uint64_t reduce_terms(tccl_dtype dtype, tccl_op op, const uint64_t *terms, const double *factors,
                      unsigned count);

/* The same bits, or both NaN. */
bool same_element(tccl_dtype dtype, uint64_t a, uint64_t b);
