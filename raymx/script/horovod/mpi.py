"""The few calls of mpi4py that Horovod scripts make. A rank's process imports this as `mpi4py.MPI`."""

import os
import pickle
from types import SimpleNamespace
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from raymx import protocol as m
from raymx.errors import InputError
from raymx.script.horovod.world import any_world, is_in_rank

rc = SimpleNamespace(initialize=True, finalize=None)  # The script sets `initialize` to leave that to Horovod.
_has_called_init = [False]


class NotOffered(InputError, AttributeError):
    """A name of mpi4py that raymx does not have."""


def _refuse(name: str) -> NoReturn:
    raise NotOffered(
        f"raymx uses no MPI, and has no {name}. Of mpi4py it has COMM_WORLD's Get_rank, Get_size, Barrier, bcast, "
        "Bcast, gather and allgather. Horovod's own functions can do the rest."
    )


class _World:
    """All ranks."""

    @property
    def rank(self) -> int:
        return any_world().rank

    @property
    def size(self) -> int:
        return len(any_world().everyone)

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def _call(self, title: str, kind: str, settings: dict[str, Any], sent: list[Any]) -> list[Any]:
        this = any_world()
        arrays = [np.frombuffer(cloudpickle.dumps(each), np.uint8) for each in sent]
        answers = this.collectives.call(this.everyone, f"MPI's {title}", m.Collective(kind, settings, []), arrays)
        return [pickle.loads(each.data) for each in answers]

    def _check(self, root: int) -> int:
        if root not in any_world().everyone:
            raise InputError(f"root must be a rank from 0 to {self.size - 1}, not {root!r}")
        return int(root)

    def Barrier(self) -> None:
        self._call("barrier", "barrier", {}, [])

    barrier = Barrier

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        is_root = self.rank == self._check(root)
        received = self._call("bcast", "broadcast_object", {"root_rank": int(root)}, [obj] if is_root else [])
        return obj if is_root else received[0]

    def Bcast(self, buf: Any, root: int = 0) -> None:
        array = buf[0] if isinstance(buf, list | tuple) else buf
        np.copyto(array, self.bcast(array, root))

    def allgather(self, sendobj: Any) -> list[Any]:
        return self._call("allgather", "allgather_object", {}, [sendobj])

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        gathered = self._call("gather", "allgather_object", {"root_rank": self._check(root)}, [sendobj])
        return gathered if self.rank == root else None

    def __getattr__(self, name: str) -> Any:
        _refuse(f"MPI.COMM_WORLD.{name}")

    def __reduce__(self) -> str:
        return "COMM_WORLD"


COMM_WORLD = _World()


def Init() -> None:
    _has_called_init[0] = True


def Is_initialized() -> bool:
    return is_in_rank() and (rc.initialize or _has_called_init[0] or any_world().is_initialized)


def Finalize() -> None:
    """There is nothing to end."""


def Is_finalized() -> bool:
    return False


def Get_processor_name() -> str:
    return os.uname().nodename


def __getattr__(name: str) -> Any:
    _refuse(f"MPI.{name}")
