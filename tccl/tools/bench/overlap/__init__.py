"""`tccl bench overlap`: a GEMM and its collective, side by side and in turn."""
