"""The harness's own teeth: the oracle against values worked out by hand, and the guards."""

import math

import pytest
import torch

from harness import Call, Case, cpu_only, on_ranks, oracle

NAN = math.nan


@pytest.mark.parametrize(
    ("dtype", "op", "terms", "expected"),
    [
        (torch.bfloat16, "SUM", [256] + [1] * 7, 264),
        (torch.float32, "SUM", [2**24, 1, 1], 2**24),
        (torch.float32, "SUM", [1, 1, 2**24], 2**24 + 2),
        (torch.float16, "AVG", [60000, 60000], 60000),
        (torch.float32, "MIN", [NAN, 3, NAN], NAN),
        (torch.float32, "MAX", [NAN, NAN], NAN),
        (torch.float32, "MIN", [0.0, -0.0], -0.0),
        (torch.float32, "MAX", [-0.0, 0.0, -0.0], 0.0),
        (torch.int8, "SUM", [127, 1], -128),
        (torch.int32, "AVG", [-4, -3], -3),
        (torch.int16, "PREMUL_SUM", [10, 100], 320),
        (torch.uint8, "AVG", [200, 41, 2], 81),
        (torch.uint16, "MAX", [1, 65535], 65535),
        (torch.uint64, "AVG", [2**64 - 2, 0, 0], (2**64 - 2) // 3),
        (torch.bool, "SUM", [True, True], True),
        (torch.complex64, "SUM", [1 + 2j, 3 - 1j], 4 + 1j),
    ],
    ids=str,
)
def test_oracle(dtype, op, terms, expected):
    result = oracle.reduce(torch.tensor(terms, dtype=dtype)[:, None], op)
    assert repr(result.tolist()) == repr(torch.tensor([expected], dtype=dtype).tolist())


@cpu_only
@on_ranks(2)
def test_one_wrong_bit_is_noticed_in_outputs_inputs_and_guards(me):
    call = Call(me, Case("reduce_scatter_tensor", 10))
    assert call.is_wrong()
    call.run()
    call.verify()
    for buffer in call.buffers:
        for place in (0, buffer.start - 1, buffer.start, buffer.end - 1, buffer.end):
            buffer.raw[place] ^= 1
            with pytest.raises(AssertionError, match="has 1 wrong"):
                call.verify()
            buffer.raw[place] ^= 1
