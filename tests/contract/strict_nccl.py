"""The NCCL transport's own logic on CPU, over a stand-in that is as strict as a GPU is allowed to be.

Each NCCL group blocks its rank until the other end runs the matching one, as if the GPU ran one kernel at a
time. An order of launches that could deadlock on some GPU deadlocks here for certain.
"""

from datetime import timedelta
from threading import get_ident
from types import SimpleNamespace

import torch.distributed as dist

from deca_ds.transport.nccl import NcclTransport
from deca_ds.world import World, join

_GROUPED = set()


class BlockingGroup:
    def __init__(self, store, rank, roster):
        self._gloo = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=roster.timeout))
        self._roster = roster

    def _start_coalescing(self):
        self._works = []

    def send(self, *args):
        self._works.append(self._gloo.send(*args))

    def recv(self, *args):
        self._works.append(self._gloo.recv(*args))

    def _end_coalescing(self):
        for work in self._works:
            work.wait(timedelta(seconds=self._roster.timeout + 0.01))
        return SimpleNamespace(wait=lambda: None)

    def shutdown(self):
        self._gloo = self._works = None

    def _group_start(self):
        _GROUPED.add(get_ident())

    def _group_end(self):
        _GROUPED.remove(get_ident())

    def abort(self):
        assert get_ident() in _GROUPED, "aborts of several communicators may wait for each other"
        self.shutdown()


class StrictNccl(NcclTransport):
    def _new_group(self, store, peer):
        return BlockingGroup(store, 1 - self._place(peer), self._roster)

    def _upload(self, header):
        return header

    def _mark(self):
        return SimpleNamespace(query=lambda: True)


def join_strictly(clients):
    world = join(clients, timeout=120)
    return World(StrictNccl(world.transport._roster, world.device), world.device)
