"""Connects the script's calls, and MXNet's, to the parts that serve them."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

from raymx import loops
from raymx import protocol as m
from raymx.checkpoint import redaction
from raymx.errors import InputError
from raymx.kvstore.client import Client
from raymx.mxnet_private import gate, gpus, iterators, learners, library
from raymx.network import batch_norm_hooks, cuda
from raymx.one_device.run import OneDeviceRun
from raymx.plan.rows import derive_seed
from raymx.script.files.use import FileUse
from raymx.script.rank.batch_norm import RankParticipant
from raymx.script.resumable import consumers, fits
from raymx.script.resumable.frames import site_of
from raymx.script.resumable.marks import Registry
from raymx.script.resumable.seeds import Seeds
from raymx.script.resumable.snapshots import SnapshotSender
from raymx.script.resumable.tracker import Tracker
from raymx.script.resumable.wrappers import wrap
from raymx.shipping.files import Places
from raymx.variables import results
from raymx.variables.values import Texts


class ThisRank:
    """This process as a rank: it installs the hooks that a script needs, and serves `resumable`."""

    def __init__(
        self, client: Client, snapshot_sender: SnapshotSender, places: Places, one_device: OneDeviceRun | None
    ) -> None:
        begin = client.begun.result()
        self.number = begin.rank
        self.size = begin.size
        self._options = begin.options
        self._home = (os.getpid(), threading.get_ident())
        self._client = client
        self._has_gradients = False
        self._registry = Registry()
        self._participant = RankParticipant(client)
        self._seeds = Seeds(begin.options.seed, begin.rank)
        self._logs = begin.logs
        self._files = FileUse(places, begin.rank, is_resuming=begin.logs is not None)
        self._tracker = Tracker(client, snapshot_sender, self._registry, self._seeds, self._files, one_device)
        snapshot_sender.before_each_offer(self._files.send_changes)

    def install(self) -> None:
        """Call it on the script's thread, before the script."""
        loops.become(self)
        gate.finish_before_forks()
        if self._options.gpus:
            cuda.prepare()
        if self._options.gpus and self.number:  # MXNet mixes a GPU's number into its seed, but each rank's is 0.
            gpus.seed_each(lambda seed, number: derive_seed(seed, "gpu", self.number, number))
        iterators.track_positions()
        learners.track_keys()
        learners.on_new_learner(self._note_learner)
        learners.after_steps(self._tracker.note_step)
        if self.size > 1:
            batch_norm_hooks.join_on_every_thread(self._participant)
            learners.before_keys_are_made(self._participant.await_statistics)
        if self.size > 1 and not self._options.are_independent:
            learners.on_local_update(self._refuse_unless_sharing)
            if not self._options.knows_of_ranks:
                library.before_backward_passes(self._note_backward_pass)
        self._seeds.install()
        if self._options.fits_are_resumable:
            fits.install()

    def begin(self, arguments: Sequence[str]) -> None:
        """Directly before the script."""
        places = self._files.places
        self._tracker.texts = Texts(redaction.secrets_of(arguments), places.to_launcher, places.to_here)
        self._files.install(self._logs or {})

    def _note_learner(self, owner: Any) -> None:
        self._registry.add_learner(owner)
        if learners.has_synchronous_store(owner):
            self._client.note_sharing(of_steps=True)

    def _note_backward_pass(self) -> None:
        """A script may update its weights by hand. One that shares its gradients has done so by its second pass."""
        if self._has_gradients:
            self._refuse_unless_sharing()
        self._has_gradients = True

    def _refuse_unless_sharing(self) -> None:
        if not (self._client.store_count or self._client.is_sharing):
            raise InputError(
                f"the {self.size} ranks share nothing, so each would train a model of its own. For a script that is "
                "written for one device, pass --data-parallel (data_parallel=True). For one that cuts its data by "
                'rank, use kvstore="dist_sync". If several models are meant, pass --independent (independent=True).'
            )

    def resumable(self, iterable: Iterable[Any], keep: Sequence[Any], caller: FrameType) -> Iterable[Any]:
        if (os.getpid(), threading.get_ident()) != self._home:
            return iterable
        consumers.see_through_tqdm()
        site = site_of(caller)
        return wrap(iterable, lambda: consumers.Pass(self._tracker.iterate(iterable, keep, site)), is_resumable=True)

    def start_again_as_one(self) -> NoReturn:
        self._client.tell(m.COORDINATOR, m.RunOnce())
        while True:  # The launcher ends this process.
            time.sleep(1)

    def check_resumed(self) -> None:
        self._tracker.finish()
        if self._options.results:
            results.write(self._options.results, f"rank {self.number}, at the end", vars(sys.modules["__main__"]))

    def close(self) -> None:
        """The script has ended, so nothing that it has left open may wait for the other ranks."""
        self._participant.close()
