"""NCCL through its C API, which costs the host least."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import torch
import torch.distributed as dist

from tccl.tools.harness.collectives import Call, RankView, uneven_blocks
from tccl.tools.harness.timing import run_all

LOADED_LIBRARY = "libnccl.so.2"  # By this name the loader finds the copy that torch already uses.
_DTYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_SUM, _SYMMETRIC_WINDOW, _UNSET, _CONFIG_MAGIC = 0, 1, -(2**31), 0xCAFEBEEF


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of 2.17. Later versions fill in the rest with their defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
    )


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.ncclGetErrorString.restype = c_char_p
        self._library.ncclGetLastError.restype = c_char_p

    def bind(self, name: str, *arguments: Any) -> Call:
        function = getattr(self._library, name)

        def call() -> None:
            if status := function(*arguments):
                detail = self._library.ncclGetLastError(None)
                text = detail or self._library.ncclGetErrorString(status)
                raise RuntimeError(f"{name}: {text.decode().strip()}")

        return call

    def call(self, name: str, *arguments: Any) -> None:
        self.bind(name, *arguments)()

    def version(self) -> str:
        code = c_int()
        self.call("ncclGetVersion", byref(code))
        return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"

    def allocate(self, size: int, device: torch.device) -> torch.Tensor:
        """Memory that can be a symmetric window. It lasts as long as the process."""
        address = c_void_p()
        self.call("ncclMemAlloc", byref(address), c_size_t(size))
        return torch.as_tensor(_DeviceBytes(address.value or 0, size), device=device)


class _DeviceBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Communicator:
    """Spans the default group."""

    def __init__(
        self, library: Library, max_ctas: int | None, stream: int, min_ctas: int | None = None
    ) -> None:
        self._library, self._stream, self._handle = library, c_void_p(stream), c_void_p()
        identity = _UniqueId()
        if dist.get_rank() == 0:
            library.call("ncclGetUniqueId", byref(identity))
        dist.broadcast(torch.frombuffer(identity, dtype=torch.uint8), 0)
        config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, 21700, *[_UNSET] * 4)
        config.minCTAs, config.maxCTAs = min_ctas or _UNSET, max_ctas or _UNSET
        place = (dist.get_world_size(), identity, dist.get_rank())
        library.call("ncclCommInitRankConfig", byref(self._handle), *place, byref(config))

    def register_window(self, heap: torch.Tensor) -> None:
        window, span = c_void_p(), (c_void_p(heap.data_ptr()), c_size_t(heap.nbytes))
        self._library.call(
            "ncclCommWindowRegister", self._handle, *span, byref(window), _SYMMETRIC_WINDOW
        )
        if not window:
            raise RuntimeError("NCCL has no symmetric windows between these GPUs")

    def bind(self, name: str, view: RankView, source: torch.Tensor, target: torch.Tensor) -> Call:
        block = min(source.numel(), target.numel())
        if name.startswith("all_to_all"):
            block //= view.ranks
        dtype = _DTYPES[str(source.dtype).removeprefix("torch.")]
        if name == "send_recv":
            sends, receives = {view.ring_neighbour(1): source}, {view.ring_neighbour(-1): target}
            return self._exchange(sends, receives, dtype)
        if name == "all_to_all_uneven":
            peers = range(view.ranks)
            sent = source.split_with_sizes(
                [block * uneven_blocks(view.rank, peer, view.ranks) for peer in peers]
            )
            received = target.split_with_sizes(
                [block * uneven_blocks(peer, view.rank, view.ranks) for peer in peers]
            )
            return self._exchange(dict(enumerate(sent)), dict(enumerate(received)), dtype)
        function, *extra = {
            "all_reduce": ("ncclAllReduce", _SUM),
            "reduce_scatter": ("ncclReduceScatter", _SUM),
            "all_gather": ("ncclAllGather",),
            "broadcast": ("ncclBroadcast", view.root),
            "reduce": ("ncclReduce", _SUM, view.root),
            "scatter": ("ncclScatter", view.root),
            "gather": ("ncclGather", view.root),
            "all_to_all": ("ncclAlltoAll",),
        }[name]
        buffers = (c_void_p(source.data_ptr()), c_void_p(target.data_ptr()))
        return self._enqueue(str(function), *buffers, c_size_t(block), dtype, *extra)

    def _enqueue(self, function: str, *arguments: Any) -> Call:
        return self._library.bind(function, *arguments, self._handle, self._stream)

    def _exchange(
        self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor], dtype: int
    ) -> Call:
        messages = [
            self._enqueue(function, c_void_p(data.data_ptr()), c_size_t(data.numel()), dtype, peer)
            for function, buffers in (("ncclSend", sends), ("ncclRecv", receives))
            for peer, data in buffers.items()
            if data.numel()
        ]
        steps = [self._library.bind("ncclGroupStart"), *messages]
        return functools.partial(run_all, [*steps, self._library.bind("ncclGroupEnd")])
