"""What a store raises. A server's error arrives as "Kind: text", which is also the form that MXNet's engine carries."""

import mxnet as mx

from raymx.errors import DeadNodeError, RaymxError


class StoreError(mx.MXNetError, RaymxError):
    """A bad call to a store, or ranks that disagree."""


def error_of(text: str) -> Exception:
    kind, _, message = text.partition(": ")
    return DeadNodeError(message) if kind == "DeadNodeError" else StoreError(message)


mx.error.register("DeadNodeError", error_of)
mx.error.register("StoreError", error_of)
