"""Text from a small pretrained model, sharded over the ranks. It needs the `decode` extra.

torchrun --standalone --nproc-per-node 3 examples/generate.py "Why is the sky blue?"

Each layer's two sums go through tccl.ops.all_reduce_add_rms_norm: see
tccl/tools/bench/decode/decoder.py.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from tccl.tools.bench.decode.communicators import TcclCommunicator
from tccl.tools.bench.decode.decoder import Decoder
from tccl.tools.bench.decode.shard import load_shard
from tccl.tools.bench.decode.source import ModelError, Source, find_weights, read_config

parser = argparse.ArgumentParser()
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
options = parser.parse_args()
if options.tokens < 1:
    parser.error("--tokens must be at least 1")

gpus = torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
torch.get_device_module(device).set_device(device)
dist.init_process_group(backend="tccl")
rank, ranks = dist.get_rank(), dist.get_world_size()

try:
    source = Source(read_config(options.model), find_weights(options.model))
    model = load_shard(source, rank, ranks, device, getattr(torch, options.dtype))
except ModelError as error:
    parser.error(f"--model: {error}")
tokenizer = AutoTokenizer.from_pretrained(options.model)
chat = [{"role": "user", "content": options.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

comm = TcclCommunicator(device, dist.group.WORLD)
decoder = Decoder(model, rank, ranks, batch=1, length=len(prompt) + options.tokens)
decoder.prefill(comm, torch.tensor([prompt], device=device))
for _ in range(options.tokens - 1):
    if decoder.sequences()[0, -1] == tokenizer.eos_token_id:
        break
    decoder.step(comm)

answer = decoder.sequences()[0, len(prompt) :].tolist()
if rank == 0:
    print(f"{len(answer)} tokens from {ranks} ranks on {device.type}:")
    print(tokenizer.decode(answer, skip_special_tokens=True))
dist.destroy_process_group()
