"""The Model of a run's best epoch."""

import copy
from collections.abc import Callable
from functools import partial

from raymx import events
from raymx.checkpoint import migrate
from raymx.checkpoint.storage import Storage
from raymx.model import Model
from raymx.network.program import Program


def best_model(storage: Storage, last: Model, program: Program, emit: Callable[[events.Event], None]) -> Model | None:
    """A Model like `last`, with the values of the best checkpoint. None if no epoch has had the figure yet."""
    found = storage.read_best(partial(migrate.read, maps=bool(program.layout.tables)))
    storage.tell_of_damage(emit)
    if found is None:
        return None
    tensors = program.layout.tensors
    if [tuple(each["value"]["shape"]) for each in found.manifest["tensors"]] != [each.shape for each in tensors]:
        assert storage.archive
        return Model._load_checkpoint(storage.archive.folder, "best", {})  # A callback has changed the layers since.
    own = copy.deepcopy(last) if program.is_gluon else last  # A Block holds its values itself.
    return own._with_values(program, map(found.snapshot.value, range(len(tensors))), last.schema)
