#include "tests/core/support/oracle.h"

#include <math.h>

#include "plan/traits.h"

typedef union word {
  uint64_t bits;
  float float32;
  double float64;
} word;

typedef struct half_format {
  int fraction_bits, bias;
} half_format;

static half_format format_of(tccl_dtype dtype) {
  return dtype == TCCL_FLOAT16 ? (half_format){10, 15} : (half_format){7, 127};
}

double decode_float(tccl_dtype dtype, uint64_t element) {
  if (dtype == TCCL_FLOAT64) return (word){element}.float64;
  if (dtype == TCCL_FLOAT32) return (word){element}.float32;
  half_format format = format_of(dtype);
  int one = 1 << format.fraction_bits;
  int exponent = (int)(element & 0x7fff) / one;
  int fraction = (int)(element & 0x7fff) % one;
  double magnitude = ldexp(exponent ? one + fraction : 2 * fraction,
                           exponent - format.bias - format.fraction_bits);
  if (exponent > 2 * format.bias) magnitude = fraction ? NAN : INFINITY;
  return element & 0x8000 ? -magnitude : magnitude;
}

uint64_t encode_float(tccl_dtype dtype, double value) {
  word encoded = {0};
  if (dtype == TCCL_FLOAT64) encoded.float64 = value;
  if (dtype == TCCL_FLOAT32) encoded.float32 = (float)value;
  if (dtype == TCCL_FLOAT64 || dtype == TCCL_FLOAT32) return encoded.bits;
  if (isnan(value)) return 0x7fff;

  /* Codes count representable magnitudes from zero, and rint rounds a tie to the even one. */
  half_format format = format_of(dtype);
  double magnitude = fmin(fabs(value), ldexp(2, format.bias));
  int exponent = ilogb(fmax(magnitude, ldexp(2, -format.bias)));
  double code = ldexp(exponent + format.bias - 1, format.fraction_bits) +
                rint(ldexp(magnitude, format.fraction_bits - exponent));
  return (uint64_t)code | (signbit(value) ? 0x8000U : 0);
}

static double least(double a, double b) {
  if (isnan(a) || isnan(b)) return NAN;
  if (a == b) return signbit(b) ? b : a;
  return a < b ? a : b;
}

/* A double has so many more digits than a float that rounding twice changes no result. */
static double accumulated(tccl_dtype dtype, double value) {
  return dtype == TCCL_FLOAT64 ? value : (float)value;
}

static double combine_floats(tccl_op op, double a, double b) {
  if (op == TCCL_MIN) return least(a, b);
  if (op == TCCL_MAX) return -least(-a, -b);
  return op == TCCL_PRODUCT ? a * b : a + b;
}

static uint64_t reduce_floats(tccl_dtype dtype, tccl_op op, const uint64_t *terms,
                              const double *factors, unsigned count) {
  double result = 0;
  for (unsigned t = 0; t < count; t++) {
    double term = decode_float(dtype, terms[t]);
    if (op == TCCL_PREMUL_SUM) term = accumulated(dtype, term * accumulated(dtype, factors[t]));
    result = t ? accumulated(dtype, combine_floats(op, result, term)) : term;
  }
  return encode_float(dtype, op == TCCL_AVG ? accumulated(dtype, result / count) : result);
}

static bool is_signed(tccl_dtype dtype) { return tccl_dtype_of(dtype)->name[0] == 'i'; }

static unsigned spare_bits(tccl_dtype dtype) {
  return 64 - 8 * (unsigned)tccl_dtype_of(dtype)->bytes;
}

/* Drops the bits that the type lacks, and extends its sign. */
static uint64_t wrap(tccl_dtype dtype, uint64_t value) {
  unsigned spare = spare_bits(dtype);
  value <<= spare;
  return is_signed(dtype) ? (uint64_t)((int64_t)value >> spare) : value >> spare;
}

static uint64_t combine_integers(tccl_dtype dtype, tccl_op op, uint64_t a, uint64_t b) {
  bool less = is_signed(dtype) ? (int64_t)a < (int64_t)b : a < b;
  switch (op) {
    case TCCL_PRODUCT:
      return a * b;
    case TCCL_MIN:
      return less ? a : b;
    case TCCL_MAX:
      return less ? b : a;
    case TCCL_BAND:
      return a & b;
    case TCCL_BOR:
      return a | b;
    case TCCL_BXOR:
      return a ^ b;
    default:
      return dtype == TCCL_BOOL ? a || b : a + b;
  }
}

uint64_t reduce_terms(tccl_dtype dtype, tccl_op op, const uint64_t *terms, const double *factors,
                      unsigned count) {
  if (tccl_dtype_of(dtype)->kind == TCCL_KIND_FLOAT) {
    return reduce_floats(dtype, op, terms, factors, count);
  }
  uint64_t result = 0;
  __int128 exact_sum = 0;
  for (unsigned t = 0; t < count; t++) {
    uint64_t factor = op == TCCL_PREMUL_SUM ? (uint64_t)(int64_t)factors[t] : 1;
    uint64_t term = wrap(dtype, terms[t] * factor);
    result = t ? wrap(dtype, combine_integers(dtype, op, result, term)) : term;
    exact_sum += is_signed(dtype) ? (__int128)(int64_t)term : (__int128)term;
  }
  if (op == TCCL_AVG && count) result = (uint64_t)(exact_sum / count);
  return result & UINT64_MAX >> spare_bits(dtype);
}

bool same_element(tccl_dtype dtype, uint64_t a, uint64_t b) {
  return a == b || (tccl_dtype_of(dtype)->kind == TCCL_KIND_FLOAT &&
                    isnan(decode_float(dtype, a)) && isnan(decode_float(dtype, b)));
}
