"""Sites as threads that train the toy model, while their links and lives follow a script."""

import copy
import random
import time
from collections import defaultdict
from functools import partial
from threading import Event, Lock
from typing import NamedTuple
from unittest.mock import patch

import torch

import deca_ds
from benchmarks.loopback_sites import write_sites
from deca_ds.sites.config import read_keys
from deca_ds.sites.job import read_site
from deca_ds.sites.links import Links
from tests import toys
from tests.privacy.steps import begin
from tests.sites.network import site_world
from tests.threads import in_thread

DEADLINE = 0.5
STEPS = 24
_BUILDING = Lock()


class Fault(NamedTuple):
    """Begins as `site` sends its n-th piece of a tensor, so in the middle of a gossip or a closing average."""

    kind: str  # "kill", "leave", "hang", or "cut", which parts `group` from all others
    site: int
    piece: int
    seconds: float
    group: tuple[int, ...] = ()


class Killed(Exception):
    pass


class Story:
    def __init__(
        self,
        folder,
        graph,
        faults=(),
        *,
        loss=0.0,
        seed=0,
        deadline=DEADLINE,
        dial_only=(),
        pause=0,
        **settings,
    ):
        self.files = write_sites(folder, graph, deadline=deadline, dial_only=dial_only)
        self.settings = toys.SETTINGS | {"total_steps": STEPS, "lr": 2e-2} | settings
        #: The steps that each site took itself, over all its lives, and those at which it was told to save.
        self.taken = [[] for _ in self.files]
        self.saves = [[] for _ in self.files]
        #: By view and step: each site that began that sum, with its state at the time.
        self.sums = defaultdict(dict)
        self._batches, self._repeats, self._pause = set(), [], pause
        self._by_a_minority = []
        self._sites = {read_keys(read_site(file)).public: site for site, file in enumerate(self.files)}
        self._faults, self._began, self._pieces = list(faults), {}, [0] * len(self.files)
        self._loss, self._chance, self._deadline = loss, random.Random(seed), deadline
        self._dead, self._leaving, self._ending, self._lock = set(), set(), Event(), Lock()

    def run(self, timeout=120):
        """Each site's final weights."""
        send = Links.send

        def unreliably(links, key, head, body=b""):
            if self._passes(self._sites[links.keys.public], self._sites[key], b'"kind":"data"' in head):
                send(links, key, head, body)

        with (
            patch.object(Links, "send", unreliably),
            patch.object(Links, "_open", self._opening(Links._open)),
        ):
            return [
                site.result(timeout)
                for site in [in_thread(self._lives, site) for site in self._sites.values()]
            ]

    def assert_sums_were_whole(self):
        """Sites that sum together hold the same bits, none offers one batch to two sums, and no minority sums."""
        assert self.sums and not self._repeats and not self._by_a_minority
        for key, states in self.sums.items():
            assert len(set(states.values())) == 1, f"sites {list(states)} differ at (view, step) {key}"

    def _record_sums(self, site, optimizer, model):
        stock, life = optimizer.rule.step, object()

        def step(block, exchange):
            at = block.position.visit, block.position.inner
            finished = (p.detach().view(-1) for p in model.parameters() if not p.requires_grad)
            parts = filter(None, (block, block.adapters))
            held = ({**part.buffers, "taken": part.taken[None]} for part in parts)
            state = torch.cat(
                [*(x for buffers in held for name, x in buffers.items() if name != "unsent"), *finished]
            )
            self.sums[optimizer.membership.view.epoch, at][site] = state.numpy().tobytes()
            self._repeats += [at] * ((life, at) in self._batches and block.g.any().item())
            self._by_a_minority += [at] * (2 * len(optimizer.membership.view.members) <= len(self.files))
            self._batches.add((life, at))
            stock(block, exchange)

        optimizer.rule.step = step

    def _opening(self, real):
        def open_message(links, key, *message):
            if not self._parted(self._sites[links.keys.public], self._sites[key]):
                yield from real(links, key, *message)

        return open_message

    def _passes(self, sender, receiver, piece):
        with self._lock:
            self._pieces[sender] += piece
            for fault in self._faults:
                due = fault.site == sender and self._pieces[sender] >= fault.piece
                if due and fault not in self._began and not self._ending.is_set():
                    self._began[fault] = time.monotonic()
                    {"kill": self._dead, "leave": self._leaving}.get(fault.kind, set()).add(sender)
        return not self._parted(sender, receiver) and self._chance.random() >= self._loss

    def _current(self, kind):
        now = time.monotonic()
        return [f for f, began in list(self._began.items()) if f.kind == kind and now < began + f.seconds]

    def _parted(self, first, second):
        cut = any((first in fault.group) != (second in fault.group) for fault in self._current("cut"))
        return cut or bool(self._dead & {first, second})

    def _lives(self, site):
        saved = None
        while True:
            world = site_world(self.files[site])
            try:
                return self._train(site, world, saved)
            except Killed as death:
                (saved,) = death.args
            finally:
                world.close()
            while any(fault.site == site for fault in self._current("kill") + self._current("leave")):
                time.sleep(0.01)
            self._dead.discard(site)
            self._leaving.discard(site)

    def _train(self, site, world, saved):
        with _BUILDING:
            model = toys.toy()
        optimizer = deca_ds.DECA(model, world=world, **self.settings)
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        self._record_sums(site, optimizer, model)
        if optimizer.privacy.on:
            begin(optimizer)

        def pause(save):
            nonlocal saved
            if site in self._dead | self._leaving:
                raise Killed(saved)
            if save:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

        def while_waiting(need):
            pause(save=need != "never")
            self.saves[site] += [optimizer.steps] * (need == "now" and not self._ending.is_set())

        optimizer.membership.while_waiting = while_waiting
        while optimizer.steps < self.settings["total_steps"]:
            pause(save=optimizer.steps % 7 == site)
            while any(fault.site == site for fault in self._current("hang")):
                time.sleep(0.01)
            if optimizer.steps == self.settings["total_steps"] - 1 and not self._recovered():
                time.sleep(0.01)
                continue
            time.sleep(self._pause)
            self.taken[site].append(optimizer.steps)
            loss = partial(toys.loss_of, model, site % 4, optimizer.steps)
            if optimizer.privacy.on:
                optimizer.privacy.clip([0], loss, torch.Tensor.backward, mixed=False)
            else:
                loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(model.state_dict())

    def _recovered(self):
        """A site that is away when the run ends cannot get the model, so the end waits for the faults to pass."""
        with self._lock:
            self._ending.set()
            ends = [began + fault.seconds for fault, began in self._began.items()]
        return not self._dead | self._leaving and time.monotonic() > max(ends, default=0) + 2 * self._deadline
