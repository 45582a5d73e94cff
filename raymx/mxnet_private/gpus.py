"""What is replaced in MXNet in a process that computes on GPUs."""

import json
from collections.abc import Callable
from typing import Any

import mxnet as mx

from raymx.mxnet_private import patches
from raymx.mxnet_private.library import LIBRARY


def number_from(first: int, count: int) -> None:
    """From now on, `mx.gpu(first)` and those after it are this process's `count` GPUs too."""

    def make(plain: Callable[..., None], context: Any, device_type: Any, device_id: int = 0) -> None:
        is_aliased = isinstance(device_type, str) and device_type == "gpu" and first <= device_id < first + count
        plain(context, device_type, device_id - first if is_aliased else device_id)

    patches.wrap(mx.Context, "__init__", make)


def seed_each(seed_of: Callable[[int, int], int]) -> None:
    """Now and after each `mx.random.seed(seed)`, every GPU gets `seed_of(seed, its number)`."""
    plain_seed = mx.random.seed

    def seed_gpus(seed: int) -> None:
        for number in range(mx.context.num_gpus()):
            plain_seed(seed_of(seed, number), mx.gpu(number))

    seed_all = LIBRARY.MXRandomSeed

    def seed(value: Any) -> int:
        code = seed_all(value)
        seed_gpus(value.value % (1 << 32))
        return code

    patches.replace(LIBRARY, "MXRandomSeed", seed)
    seed_gpus(0)


@patches.once
def keep_dropout_from_cudnn() -> None:
    """cuDNN takes its seed from C's `rand()`, which `mx.random.seed` does not reach."""

    def without_cudnn(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return plain(*arguments, **(options | {"cudnn_off": True} if len(arguments) < 5 else options))

    for owner in (mx.nd, mx.nd.op, mx.sym, mx.sym.op):
        patches.wrap(owner, "Dropout", without_cudnn)
    for owner in (mx.npx, mx.nd.npx, mx.sym.npx):
        patches.wrap(owner, "dropout", without_cudnn)
    from_json = LIBRARY.MXSymbolCreateFromJSON

    def load_json(text: Any, made: Any) -> int:
        return from_json(mx.base.c_str(_without_cudnn_dropout(text.value.decode())), made)

    def load_file(plain: Callable[[Any, Any], int], path: Any, made: Any) -> int:
        try:
            with open(path.value, "rb") as file:
                return load_json(mx.base.c_str(file.read().decode()), made)
        except (OSError, ValueError):  # MXNet says what is wrong with it.
            return plain(path, made)

    from_file = LIBRARY.MXSymbolCreateFromFile
    patches.replace(LIBRARY, "MXSymbolCreateFromJSON", load_json)
    patches.replace(LIBRARY, "MXSymbolCreateFromFile", lambda path, made: load_file(from_file, path, made))


def _without_cudnn_dropout(text: str) -> str:
    if '"Dropout"' not in text:
        return text
    graph = json.loads(text, strict=False)
    for node in graph["nodes"]:
        if node["op"] == "Dropout":
            node.setdefault(next((key for key in ("attr", "param") if key in node), "attrs"), {})["cudnn_off"] = "True"
    return json.dumps(graph, ensure_ascii=False)  # MXNet reads no \u escapes.
