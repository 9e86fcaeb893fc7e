"""What a reduction must give, bit for bit, in plain elementwise operations."""

import functools

import torch

from harness.values import COMPLEX, FLOATS, UNSIGNED, signed_twin


def premul_factor(rank, dtype):
    """Differs between ranks. For floats it is inexact, so a fused multiply-add would show."""
    return (rank + 1) / 3 if dtype in FLOATS else float(rank + 2)


def reduce(terms, op):
    """Combine the rows of `terms`, one from each rank, in rank order."""
    if terms.numel() == 0:
        return terms[0]
    if terms.dtype in COMPLEX:
        return reduce(terms.view(terms.dtype.to_real()), op).view(terms.dtype)
    if terms.dtype == torch.bool:
        return functools.reduce(BOOLEAN_STEPS[op], terms)
    return reduce_floats(terms, op) if terms.dtype in FLOATS else reduce_integers(terms, op)


def least(a, b):
    return torch.where(b.isnan() | (b < a) | ((b == a) & b.signbit()), b, a)


def greatest(a, b):
    return torch.where(b.isnan() | (b > a) | ((b == a) & a.signbit()), b, a)


SUMS = dict.fromkeys(["SUM", "AVG", "PREMUL_SUM"], torch.add)
FLOAT_STEPS = SUMS | {"PRODUCT": torch.mul, "MIN": least, "MAX": greatest}
INTEGER_STEPS = SUMS | {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
BOOLEAN_STEPS = (
    dict.fromkeys(["SUM", "MAX", "BOR"], torch.logical_or)
    | dict.fromkeys(["PRODUCT", "MIN", "BAND"], torch.logical_and)
    | {"BXOR": torch.logical_xor}
)


def reduce_floats(terms, op):
    rows = terms.to(torch.float64 if terms.dtype == torch.float64 else torch.float32)
    if op == "PREMUL_SUM":
        rows = [row * premul_factor(rank, terms.dtype) for rank, row in enumerate(rows)]
    total = functools.reduce(FLOAT_STEPS[op], rows)
    if op == "AVG":  # On CUDA torch divides by a scalar through its reciprocal.
        total = total / torch.full_like(total, len(terms))
    return total.to(terms.dtype)


def reduce_integers(terms, op):
    """torch has few operations on unsigned types, so work on their bits as signed ones."""
    twin = signed_twin(terms.dtype)
    unsigned = terms.dtype in UNSIGNED
    rows = terms.view(twin)
    if op == "AVG":
        return average(rows, unsigned).view(terms.dtype)
    if op == "PREMUL_SUM":
        rows = [row * int(premul_factor(rank, twin)) for rank, row in enumerate(rows)]
    if unsigned and op in ("MIN", "MAX"):
        top_bit = torch.iinfo(twin).min
        total = functools.reduce(INTEGER_STEPS[op], rows ^ top_bit) ^ top_bit
    else:
        total = functools.reduce(INTEGER_STEPS[op], rows)
    return total.view(terms.dtype)


def average(rows, unsigned):
    """The exact sum over the count, towards zero: from each term's own quotient and remainder."""
    count, bits, wide = len(rows), 8 * rows.element_size(), rows.long()
    quotients, remainders = wide // count, wide % count
    if unsigned:  # A term that reads as negative is 2**bits larger.
        quotients = quotients + (wide < 0) * ((2**bits // count + 2**63) % 2**64 - 2**63)
        remainders = remainders + (wide < 0) * (2**bits % count)
    floor = quotients.sum(0) + remainders.sum(0) // count
    inexact = remainders.sum(0) % count != 0
    return (floor if unsigned else floor + ((floor < 0) & inexact)).to(rows.dtype)
