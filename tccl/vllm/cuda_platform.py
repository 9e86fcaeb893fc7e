"""vLLM's CUDA platform, with tccl."""

from tccl.vllm.hooks import overriding, relying_on_vllm
from tccl.vllm.platform import Substituting

with relying_on_vllm():
    from vllm.platforms.cuda import CudaPlatform


@overriding
class TcclCudaPlatform(Substituting, CudaPlatform):
    _communicator = "tccl.vllm.cuda.TcclCudaCommunicator"
    _stock_worker, _worker = "vllm.v1.worker.gpu_worker.Worker", "tccl.vllm.cuda.TcclCudaWorker"
