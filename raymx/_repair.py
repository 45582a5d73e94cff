"""Makes MXNet 1.9.1 importable on NumPy 1.24 and later, which dropped `np.bool`.

Import sorters put mxnet before raymx, and an actor may unpickle an MXNet object first, so `_repair.pth` runs this
file at interpreter start. It imports nothing until someone asks for MXNet.
"""

import sys


class _Repair:
    """An import hook that gives NumPy its `bool` back just before MXNet is imported."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "mxnet":
            import numpy

            vars(numpy).setdefault("bool", bool)


sys.meta_path.insert(0, _Repair)
