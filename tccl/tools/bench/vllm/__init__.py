"""`tccl bench vllm`: the serving workloads on vLLM itself."""
