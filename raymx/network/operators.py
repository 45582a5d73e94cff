"""What is known of MXNet's operators: along which axes each combines values. One that is not here may mix rows."""

import ast
import functools
import re
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

INDEX = "indexing"  # Like the next, a name that a trace has for something that is no operator of MXNet's.
OUTPUT = "output"  # One of the network's, as the loss gets it.
Attrs = Mapping[str, str]
# Takes an operator's attributes, and the place and rank of one of its inputs. Negative axes count from the end.
MixedAxes = Callable[[Attrs, int, int], Collection[int]]


def _names(text: str, *prefixes: str) -> set[str]:
    return {prefix + name for name in text.split() for prefix in prefixes or [""]}


SOFTMAX_LOSSES = _names("SoftmaxOutput Softmax")
REGRESSION_LOSSES = _names("LinearRegressionOutput MAERegressionOutput LogisticRegressionOutput")
OWN_LOSSES = _names("MakeLoss make_loss")
LOSSES = SOFTMAX_LOSSES | REGRESSION_LOSSES | OWN_LOSSES | {"SVMOutput"}
SUMS = _names("sum _np_sum")
MEANS = _names("mean _npi_mean")
ADDITIONS = _names("elemwise_add elemwise_sub broadcast_add broadcast_sub add_n _npi_add _npi_subtract")
PRODUCTS = _names("elemwise_mul broadcast_mul _npi_multiply")
DIVISIONS = _names("elemwise_div broadcast_div _npi_true_divide")
SCALAR_ADDITIONS = _names("_plus_scalar _minus_scalar _rminus_scalar")
SCALAR_ADDITIONS |= _names("add_scalar subtract_scalar rsubtract_scalar", "_npi_")
SCALAR_PRODUCTS = _names("_mul_scalar _npi_multiply_scalar")
SCALAR_DIVISIONS = _names("_div_scalar _npi_true_divide_scalar")
RECIPROCALS = _names("_rdiv_scalar _npi_rtrue_divide_scalar reciprocal _npi_reciprocal")
COPIES = _names("_copy _copyto _np_copy BlockGrad negative _npi_negative amp_cast") | {OUTPUT}
# They keep the order of the values.
RESHAPES = _names("Reshape Flatten expand_dims squeeze reshape_like _np_reshape _npx_reshape _np_squeeze")
BROADCASTS = _names("broadcast_to broadcast_axis broadcast_like _npi_broadcast_to")
CONCATENATIONS = _names("Concat _npi_concatenate")
SPLITS = _names("SliceChannel _split_v2")
BATCH_NORMS = _names("BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_BatchNormWithReLU _contrib_SyncBatchNorm")
# The rows' axis of their output may be longer or shorter than that of an input, with each row's values still together.
WIDENING = {"repeat"} | _names("selfatt_qk selfatt_valatt encdec_qk encdec_valatt", "_contrib_interleaved_matmul_")

_DISTRIBUTIONS = "uniform normal gamma exponential poisson negative_binomial generalized_negative_binomial"
_LIKE = _names("zeros_like ones_like _npi_full_like") | {f"{op}_like" for op in _names(_DISTRIBUTIONS, "_random_")}
# No position in their output differs from any other, except by chance.
FILLS = _LIKE | _names("_zeros _zeros_without_dtype _ones _full _set_value _npi_zeros _npi_ones _random_randint")
FILLS |= _names(_DISTRIBUTIONS, "_random_") | _names("uniform normal bernoulli gumbel logistic", "_npi_")
# By operator, the input of which it reads only the shape.
SHAPE_INPUTS = dict.fromkeys(_LIKE | _names("_contrib_arange_like _contrib_MultiBoxPrior"), 0)
SHAPE_INPUTS |= dict.fromkeys(_names("reshape_like broadcast_like slice_like _contrib_BilinearResize2D"), 1)

_COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal less less_equal logical_and logical_or"
_COMPARISONS += " logical_xor"
_BINARY = f"{_COMPARISONS} maximum minimum mod rmod power rpower hypot arctan2"
_ROUNDINGS = "ceil floor fix rint round around sign trunc logical_not isnan isinf isfinite"
_UNARY = f"{_ROUNDINGS} abs absolute exp expm1 log log10 log1p log2 sqrt rsqrt cbrt rcbrt square sin cos tan sinh cosh"
_UNARY += " tanh arcsin arccos arctan arcsinh arccosh arctanh degrees radians erf erfinv gammaln relu sigmoid softsign"
_UNARY += " hard_sigmoid smooth_l1 clip nan_to_num where where_lscalar where_rscalar where_scalar2"
_ELEMENTWISE = _names(_UNARY, "", "_npi_", "_npx_") | _names(_BINARY, "_", "broadcast_", "_npi_")
_ELEMENTWISE |= {f"{op}_scalar" for op in _names(_BINARY, "_", "_npi_")} | _names(_DISTRIBUTIONS, "_sample_")
_ELEMENTWISE |= _names("Activation Cast cast_storage amp_multicast gamma one_hot") | OWN_LOSSES
_ELEMENTWISE |= _names("div_sqrt_dim gradientmultiplier round_ste sign_ste", "_contrib_") | REGRESSION_LOSSES
_ELEMENTWISE |= ADDITIONS | PRODUCTS | DIVISIONS | SCALAR_ADDITIONS | SCALAR_PRODUCTS | SCALAR_DIVISIONS | RECIPROCALS
# They move or drop values. One that does so along the rows changes their length, and is caught by that.
_REARRANGEMENTS = _names("transpose SwapAxis _np_transpose _np_moveaxis stack _npi_stack slice_axis slice_like Pad")
_REARRANGEMENTS |= _names("tile repeat") | CONCATENATIONS | SPLITS | COPIES | BROADCASTS

NO_GRADIENT = _names(_COMPARISONS, "_", "broadcast_", "_npi_") | _names(_ROUNDINGS, "", "_npi_")
NO_GRADIENT |= {f"{op}_scalar" for op in _names(_COMPARISONS, "_", "_npi_")} | _LIKE
NO_GRADIENT |= _names("BlockGrad argmax argmin argsort _npi_argmax _npi_argmin one_hot")


_parsing = threading.Lock()  # Python 3.11's `ast` may raise SystemError if two threads parse at once, as slices do.


def setting(attrs: Attrs, name: str, default: Any = None) -> Any:
    """An attribute as a Python value, which callers share and must not change."""
    text = attrs.get(name)
    return default if text is None else _parse(str(text))


@functools.lru_cache(4096)
def _parse(text: str) -> Any:
    try:
        # A Symbol's file may have "true", or Python 2's "(1L, 1L)".
        with _parsing:
            return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text).capitalize())
    except (ValueError, SyntaxError):
        return text


def has_statistics(op: str, attrs: Attrs) -> bool:
    """Whether it is a BatchNorm that takes them from its batch while it trains."""
    return op in BATCH_NORMS and not setting(attrs, "use_global_stats")


def reduced_axes(attrs: Attrs, rank: int, default: Any = None) -> set[int]:
    """Those that an `axis` attribute names. None, or an empty tuple, names all."""
    named = setting(attrs, "axis", default)
    if named is None or named in ((), []):
        return set(range(rank))
    axes = {each % max(1, rank) for each in ([named] if isinstance(named, int) else named)}
    return set(range(rank)) - axes if setting(attrs, "exclude") else axes


def _along(default: Any) -> MixedAxes:
    """It works along `axis` in its first input. The others have lengths or indices."""
    return lambda attrs, place, rank: () if place else reduced_axes(attrs, rank, default)


def _with_weights(first: MixedAxes) -> MixedAxes:
    """All inputs but the first are weights."""
    return lambda attrs, place, rank: range(rank) if place else first(attrs, place, rank)


def _nowhere(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return ()


def _all_but_the_first(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return range(1, rank)


def _fully_connected(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return range(1, rank) if setting(attrs, "flatten", True) else [-1]


def _dot(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    is_transposed = setting(attrs, "transpose_b" if place else "transpose_a")
    return [-1] if bool(is_transposed) == bool(place) else [0]


def _matrix_product(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return [-2] if place and rank > 1 else [-1]


def _time_first(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    """Sequences and states have their rows second. Labels and lengths have them first."""
    return [0, 2] if rank == 3 else range(1, rank)


def _recurrent(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return range(rank) if place == 1 else _time_first(attrs, place, rank)


def _softmax_output(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    if place:
        return range(1, rank) if setting(attrs, "multi_output") else ()
    return [-1] if setting(attrs, "preserve_shape") and not setting(attrs, "multi_output") else range(1, rank)


def _slice(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return [axis for axis, step in enumerate(setting(attrs, "step") or ()) if step not in (None, 1)]


def _index(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return () if place else setting(attrs, "axis")


def _dropout(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    axes = setting(attrs, "axes") or ()
    return [axes] if isinstance(axes, int) else axes


def _leaky_relu(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    return range(rank) if place else [1] if attrs.get("act_type") == "prelu" else ()


def _attention(attrs: Attrs, place: int, rank: int) -> Collection[int]:
    """Projections are (time, rows, values), and attention weights (rows and heads, time, time)."""
    return [1, 2] if place else [0, 2]


_IMAGE_LAYERS = _names("Pooling Pooling_v1 LRN L2Normalization SoftmaxActivation depth_to_space space_to_depth")
_IMAGE_LAYERS |= _names("BilinearSampler GridGenerator SpatialTransformer Correlation SVMOutput argmax_channel")
_IMAGE_LAYERS |= _names("AdaptiveAvgPooling2D BilinearResize2D MultiBoxTarget MultiBoxDetection", "_contrib_")
_IMAGE_LAYERS |= _names("DeformableConvolution ModulatedDeformableConvolution", "_contrib_") | {"batch_take"}
_LAYERS_WITH_WEIGHTS = _names("Convolution Convolution_v1 Deconvolution InstanceNorm GroupNorm")
_REDUCTIONS = _names("max min prod nansum nanprod norm argmax argmin _np_max _np_min _np_prod _np_all _np_any")
_REDUCTIONS |= _names("argmax argmin std var norm flip", "_npi_") | _names("reverse _np_cumsum _np_roll") | SUMS | MEANS
_ALONG_THE_LAST = _names("softmax log_softmax softmin topk sort argsort pick _npi_diff")
_MATRIX_OPERATORS = {"batch_dot", "_contrib_box_nms"} | _names(
    "gemm gemm2 potrf potri trmm trsm sumlogdiag syrk inverse det slogdet extractdiag extracttrian", "_linalg_"
)

MIXED_AXES: dict[str, MixedAxes] = {
    **dict.fromkeys(_ELEMENTWISE | _REARRANGEMENTS, _nowhere),
    **dict.fromkeys(_IMAGE_LAYERS | {"UpSampling"}, _all_but_the_first),
    **dict.fromkeys(_LAYERS_WITH_WEIGHTS, _with_weights(_all_but_the_first)),
    **dict.fromkeys(_REDUCTIONS, _along(None)),
    **dict.fromkeys(_ALONG_THE_LAST, _along(-1)),
    **dict.fromkeys(_names("take SequenceMask SequenceLast SequenceReverse"), _along(0)),
    **dict.fromkeys(_MATRIX_OPERATORS, lambda attrs, place, rank: [-2, -1]),
    **dict.fromkeys(_names("_linalg_makediag _linalg_maketrian _sample_multinomial"), lambda *_: [-1]),
    **dict.fromkeys(_names("_np_dot _npi_matmul"), _matrix_product),
    **dict.fromkeys(_names("Embedding _contrib_SparseEmbedding"), _with_weights(_nowhere)),
    **dict.fromkeys(BATCH_NORMS, _with_weights(_along(1))),
    **dict.fromkeys(SOFTMAX_LOSSES, _softmax_output),
    **dict.fromkeys(_names("selfatt_valatt encdec_valatt", "_contrib_interleaved_matmul_"), _attention),
    **dict.fromkeys(_names("selfatt_qk encdec_qk", "_contrib_interleaved_matmul_"), _time_first),
    "LayerNorm": _with_weights(_along(-1)),
    "FullyConnected": _with_weights(_fully_connected),
    "LeakyReLU": _leaky_relu,
    "Dropout": _dropout,
    "RNN": _recurrent,
    "CTCLoss": _time_first,
    "dot": _dot,
    "slice": _slice,
    INDEX: _index,
}
