"""The table from which vLLM's grouped GEMM takes dispatched rows."""

import torch

from harness import each_engine, on_ranks


@each_engine
@on_ranks(1)
def test_each_row_is_in_one_block_of_its_expert(me):
    from tccl.vllm.expert_blocks import cut_into_blocks  # Triton reads its variable on import.

    size = 16
    for counts in ([0, 0, 0], [1, 1, 1], [0, 16, 0, 17, 15, 0], [40], [17, 33]):
        for spare in (1 - any(counts), 50):
            most, expected, experts = sum(counts) + spare, [], []
            for expert, rows in enumerate(torch.arange(sum(counts)).split(counts)):
                padded = rows.tolist() + [most] * (-len(rows) % size)
                expected += padded
                experts += [expert] * (len(padded) // size)
            given = torch.tensor(counts, dtype=torch.int32, device=me.device)
            blocks = cut_into_blocks(given, most, size)
            assert int(blocks.used_rows) == len(expected)
            assert blocks.rows[: len(expected)].tolist() == expected
            assert blocks.experts[: len(experts)].tolist() == experts
