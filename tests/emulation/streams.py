"""Pretend streams, events and memory. Work runs at once, but a vector clock tells what a GPU could have reordered."""

import collections
import itertools

import torch

_handles = itertools.count(1)


def _merge(clock, other):
    for stream, tick in list(other.items()):
        clock[stream] = max(clock[stream], tick)


class Stream:
    def __init__(self, gpu, device):
        self.gpu = gpu
        self.device = device
        self.cuda_stream = next(_handles)
        self.clock = collections.Counter()
        """How much of each stream's work is known to precede this one's next."""
        self.freed = collections.Counter()
        """The last use, by other streams, of memory that this one may now allocate again."""

    def __repr__(self):
        return "the default stream" if self is self.gpu.default_stream(self.device) else f"stream {self.cuda_stream}"

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def follows(self, other, tick):
        return other.gpu is not self.gpu or tick <= max(self.clock[other], self.gpu.finished[other])

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event(self.gpu)
        event.record(self)
        return event

    def synchronize(self):
        self.gpu.wait_for(self)

    def finish(self):
        _merge(self.gpu.finished, self.clock)


class Event:
    def __init__(self, gpu):
        self.gpu = gpu
        self.clock = collections.Counter()

    def record(self, stream=None):
        self.clock = (stream or self.gpu.current_stream()).clock.copy()

    def wait(self, stream=None):
        (stream or self.gpu.current_stream()).wait_event(self)

    synchronize = Stream.synchronize
    finish = Stream.finish


class Memory:
    """One allocation. As in torch's allocator, it belongs to the stream that was current when it was made."""

    def __init__(self, stream, nbytes):
        self.nbytes = 0
        self.stream = stream
        self.recorded = {stream}
        self._uses = collections.defaultdict(dict)
        gpu = stream.gpu
        for other, tick in list(stream.freed.items()):
            if not stream.follows(other, tick):
                raise RuntimeError(f"{stream} may reuse memory that {other} still uses: wait, or call record_stream")
        if gpu.allocated_bytes + nbytes > gpu.card.total_memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        self.nbytes = nbytes
        gpu.allocated_bytes += nbytes
        gpu.peak_bytes = max(gpu.peak_bytes, gpu.allocated_bytes)

    def __del__(self):
        self.stream.gpu.allocated_bytes -= self.nbytes
        for other in self._uses.keys() - self.recorded:
            self.stream.freed[other] = max(self.stream.freed[other], *self._uses[other].values())

    def use(self, stream, start, stop, writes):
        """Note that `stream` reads or writes some bytes, and raise if another might be doing so at the same time."""
        for other in self._uses.keys() - {stream}:
            for (other_start, other_stop, wrote), tick in list(self._uses[other].items()):
                clash = (writes or wrote) and start < other_stop and other_start < stop
                if clash and not stream.follows(other, tick):
                    raise RuntimeError(f"{stream} uses a tensor without waiting for {other}, and one of them writes it")
        stream.clock[stream] += 1
        self._uses[stream][start, stop, writes] = stream.clock[stream]
