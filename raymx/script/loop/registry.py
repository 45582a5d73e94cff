"""Names for a rank's Trainers and Modules that are the same after a restart."""

import weakref
from collections import Counter
from typing import Any

from raymx.mxnet_private import learners

Name = tuple[str, int]  # What it is, and how many such came before it.


class Registry:
    def __init__(self) -> None:
        self.learners: weakref.WeakValueDictionary[Name, Any] = weakref.WeakValueDictionary()
        self._counts: Counter[str] = Counter()

    def add_learner(self, owner: Any) -> None:
        if not any(owner is each for each in self.learners.values()):
            what = learners.signature_of(owner)
            self.learners[what, self._counts[what]] = owner
            self._counts[what] += 1
