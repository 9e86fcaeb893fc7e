"""Starts two ranks that come to their end in the way named, and prints their exit statuses."""

import atexit
import contextlib
import subprocess
import sys
from pathlib import Path

device, ending, folder, *own_rank = sys.argv[1:]
if not own_rank:
    ranks = [subprocess.Popen([sys.executable, *sys.argv, str(rank)]) for rank in range(2)]
    print("statuses", [rank.wait() for rank in ranks])
    sys.exit()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

rank = int(own_rank[0])
log = Path(folder, str(rank)).open("w")  # noqa: SIM115
log.write("never flushed")
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("tccl", init_method=f"file://{folder}/store", rank=rank, world_size=2)
tensor = torch.ones(10, device=device)
dist.all_reduce(tensor)

if ending == "standing_receive":
    dist.irecv(tensor, 1 - rank)
elif ending == "poll":
    if rank == 0:
        work = dist.irecv(tensor, 1)
        while not work.is_completed():
            pass
    else:
        dist.destroy_process_group()
        sys.exit(1)
elif ending == "replay":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    dist.destroy_process_group()
    graph.replay()
    torch.cuda.synchronize()
else:
    work = dist.all_reduce(tensor[rank:], async_op=True)
if ending == "collect":
    with contextlib.suppress(dist.DistBackendError):
        work.wait()
if ending == "atexit":
    atexit.register(dist.destroy_process_group)
elif ending not in ("exit", "replay"):
    dist.destroy_process_group()
