"""send, recv and their batches."""

import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from failure.helpers import fails
from harness import Case, check, counting, cpu_only, cuda_only, on_ranks, with_env, within
from harness.calls import Guarded
from harness.values import DTYPES, make_terms

COUNTS = (0, 1, 15, 4096, 20_003, 100_001, 131_072, 131_073, 9_000_017)


class Message:
    """What `sender` sends, in a guarded buffer at either end."""

    def __init__(self, me, sender, receiver, count, dtype=torch.uint8, seed=0, offset=0):
        self.name = f"{count} {dtype} from {sender} to {receiver}"
        self.sender, self.receiver = sender, receiver
        seed += 1000 * sender + 100 * receiver
        self.values = make_terms("any_bits", dtype, 1, count, seed, me.device)[0]
        self.outbox, self.inbox = Guarded(self.values, offset), Guarded(self.values, 3 * offset)
        self.outbox.paint(self.outbox.raw, self.values)
        self.inbox.paint(self.inbox.raw, None)

    def send(self, how=dist.send, **arguments):
        return how(self.outbox.tensor, self.receiver, **arguments)

    def receive(self, how=dist.recv, **arguments):
        return how(self.inbox.tensor, self.sender, **arguments)

    def verify(self):
        assert not self.inbox.wrong_bytes(self.values, any_nan=False).any(), self.name

    def deliver(self, me):
        if me.rank == self.sender:
            self.send()
        elif me.rank == self.receiver:
            self.receive()
            self.verify()


def exchange(me, pairs, count, seed=0, receives_first=False):
    """One batch with a message for each (sender, receiver) pair that this rank is in."""
    messages = [Message(me, *pair, count, seed=seed) for pair in pairs if me.rank in pair]
    incoming = [message for message in messages if message.receiver == me.rank]
    sends = [
        dist.P2POp(dist.isend, m.outbox.tensor, m.receiver) for m in messages if m.sender == me.rank
    ]
    receives = [dist.P2POp(dist.irecv, m.inbox.tensor, m.sender) for m in incoming]
    for work in dist.batch_isend_irecv(receives + sends if receives_first else sends + receives):
        work.wait()
    for message in incoming:
        message.verify()


def ring(me):
    return [(rank, (rank + 1) % me.size) for rank in range(me.size)]


@on_ranks(2)
def test_every_size_and_offset(me):
    with counting(me) as taken:
        for count in COUNTS:
            for offset in (0, 1):
                Message(me, offset, 1 - offset, count, offset=offset).deliver(me)
    assert taken.bytes == {"channel": 2 * sum(COUNTS)}


@on_ranks(2)
def test_every_type(me):
    for dtype in DTYPES:
        Message(me, 0, 1, 333, dtype).deliver(me)


@on_ranks(4)
def test_a_pair_needs_no_other_rank(me):
    Message(me, 3, 1, 5000).deliver(me)
    me.meet()
    check(me, Case("all_reduce", 100))


@on_ranks(2)
def test_messages_arrive_in_order(me):
    messages = [Message(me, 0, 1, 5 ** (seed % 9), seed=seed) for seed in range(40)]
    works = [m.receive(dist.irecv) if me.rank else m.send(dist.isend) for m in messages]
    for work, message in zip(works[::-1], messages[::-1], strict=True):
        work.wait()
        if me.rank:
            message.verify()


@cuda_only
@pytest.mark.parametrize("filler_count", [0, 1, 140_000])
@on_ranks(2)
def test_a_long_letter_takes_nothing_from_an_old_one_with_its_tag(me, filler_count):
    """The sender is late, and slow for its odd address, so the receiver polls ahead of it."""
    tags, slots, filler = 1024, 2, Message(me, 0, 1, filler_count)
    for turn in range(3):
        for slot in range(slots):
            letter = Message(me, 0, 1, 131_072, seed=slots * turn + slot, offset=1 - me.rank)
            me.meet()
            time.sleep(0 if me.rank else 0.05)
            letter.deliver(me)
        for _ in range(tags - slots):
            filler.receive() if me.rank else filler.send()


@on_ranks(2)
def test_messages_and_collectives_do_not_wait_for_each_other(me):
    me.warm_up()
    message = Message(me, 0, 1, 9_000_000)
    message.deliver(me)
    message.inbox.tensor.zero_()
    tensor = me.full(10, 1)
    if me.rank == 0:
        work = message.send(dist.isend)
    dist.all_reduce(tensor)
    if me.rank == 1:
        work = message.receive(dist.irecv)
    work.wait()
    assert tensor.tolist() == [2] * 10
    if me.rank == 1:
        message.verify()


@on_ranks(2, 3, 8)
def test_batches(me):
    everyone = [(a, b) for a in range(me.size) for b in range(me.size) if a != b]
    for receives_first in (False, True):
        exchange(me, ring(me), 3_000_001, receives_first=receives_first)
        for count in (170_001, 70_001):
            exchange(me, everyone, count, receives_first=receives_first)
        for seed in range(5):
            exchange(me, ring(me), 1000 * seed, seed, receives_first)


@on_ranks(2)
def test_a_batch_may_hold_a_message_to_oneself(me):
    for count in (100_001, 200_001):
        exchange(me, [(0, 0), (1, 1), (0, 1)], count)


@on_ranks(2)
def test_a_long_batch_for_one_peer(me):
    sent = [me.full(1000 + index, me.rank * 1000 + index) for index in range(100)]
    received = [torch.zeros_like(tensor) for tensor in sent]
    batch = [dist.P2POp(dist.isend, tensor, me.next) for tensor in sent]
    batch += [dist.P2POp(dist.irecv, tensor, me.next) for tensor in received]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(torch.cat(received), torch.cat(sent) + (me.next - me.rank) * 1000)


@cpu_only
@on_ranks(2)
def test_tags_pick_the_message(me):
    messages = [Message(me, 0, 1, count, seed=tag) for tag, count in enumerate((10, 5_000_000, 10))]
    if me.rank == 0:
        for work in [message.send(dist.isend, tag=tag) for tag, message in enumerate(messages)]:
            work.wait()
    else:
        for tag in (2, 0, 1):
            messages[tag].receive(tag=tag)
            messages[tag].verify()


@cpu_only
@on_ranks(4)
def test_receiving_from_any_rank(me):
    tensor = me.full(100_000, me.rank)
    if me.rank:
        dist.send(tensor, 0)
        return
    received = sorted((dist.recv(tensor), tensor.unique().tolist()) for _ in me.peers)
    assert received == [(peer, [peer]) for peer in me.peers]


@cuda_only
@with_env(CUDA_DEVICE_MAX_CONNECTIONS="1")
@on_ranks(4)
def test_a_ring_with_one_hardware_queue(me):
    for seed in range(6):
        exchange(me, ring(me), 30_000_001, seed, receives_first=seed % 2)
        check(me, Case("all_reduce", 1_000_000, async_op=True), seed=seed)


@cpu_only
@on_ranks(2, 3)
def test_a_timeout_starts_when_somebody_waits(me):
    group, flags = me.group(), [me.full(1, 0), me.full(1, 0)]
    me.meet()
    group.set_timeout(timedelta(seconds=0.4))
    stop, never = (dist.irecv(flag, 1, group, tag) for tag, flag in enumerate(flags))
    time.sleep(1)
    if me.rank == 1:
        for rank in range(me.size):
            dist.isend(me.full(1, 7), rank, group).wait()
    stop.wait()
    me.meet()
    if me.rank == 0:
        assert flags[0] == 7
        with within(1.2, least_s=0.35), fails("timed out after 0.4 s waiting for rank 1"):
            never.wait()


@cpu_only
@pytest.mark.parametrize("source", [0, None])
@on_ranks(2)
def test_thirty_thousand_messages_with_their_tags_in_any_order(me, source):
    count = 30_000
    tags = torch.randperm(count, generator=torch.Generator().manual_seed(me.rank)).tolist()
    values = torch.zeros(count) if me.rank else torch.arange(float(count))
    post = (
        functools.partial(dist.irecv, src=source)
        if me.rank
        else functools.partial(dist.isend, dst=1)
    )
    for work in [post(values[tag], tag=tag) for tag in tags]:
        work.wait()
    assert torch.equal(values, torch.arange(float(count)))


@cuda_only
@on_ranks(2)
def test_waiting_receives_leave_the_gpu_to_their_sender(me):
    """Their lanes together are more than the GPU has SMs."""
    groups = [me.group(max_ctas=64) for _ in range(6)]
    messages = [Message(me, 0, 1, 9_000_017, seed=seed) for seed in range(len(groups))]
    for group in groups:
        me.warm_up(group)
    pairs = list(zip(messages, groups, strict=True))
    works = [message.receive(dist.irecv, group=group) for message, group in pairs if me.rank]
    time.sleep(0.1)
    me.meet()
    for message, group in () if me.rank else pairs[::-1]:
        message.send(group=group)
    for work in works:
        work.wait()
    for message in messages if me.rank else ():
        message.verify()


@cuda_only
@with_env(CUDA_DEVICE_MAX_CONNECTIONS="1")
@on_ranks(2)
def test_a_waiting_receive_holds_up_no_send_in_its_hardware_queue(me):
    me.warm_up()
    incoming, outgoing = (Message(me, a, 1 - a, 9_000_017) for a in (me.next, me.rank))
    for work in (incoming.receive(dist.irecv), outgoing.send(dist.isend)):
        work.wait()
    incoming.verify()
