"""A network and its parameters: what goes into a Trainer, and what comes out."""

import copy
import glob
import itertools
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np

from raymx.batch import Batch, InputForm, Sample, is_sparse
from raymx.checkpoint import models
from raymx.checkpoint.folder import Folder
from raymx.data.feeds import Feed, RowFeed, checked_batches, open_feed
from raymx.data.ray_data import ending_passes
from raymx.data.source import Schema
from raymx.errors import CheckpointWarning, InputError, gist, listing
from raymx.export import examples, files, inference
from raymx.metrics.accumulator import MetricAccumulator, Seen
from raymx.mxnet_private import gluon_blocks
from raymx.mxnet_private.library import filtered_stderr
from raymx.mxnet_private.numpy_mode import NumpyMode
from raymx.network import net as nets
from raymx.network.block.net import BlockNet
from raymx.network.net import ModelOptions
from raymx.network.outputs import concatenate
from raymx.network.program import Device, Program, measure_outputs
from raymx.network.symbol.net import SymbolNet
from raymx.plan.rows import derive_seed
from raymx.protocol import RowRule
from raymx.settings import check_count

_UNIFORM = mx.init.Uniform(0.01)
_NUMPY_ARRAY_MAGIC = b"\xca\xfa\x93\xf9"  # How an array of version 3 begins, after the 24 bytes that begin the file.


def _names(names: Iterable[str] | str | None) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


class Model:
    """A network with its parameters. It needs no Ray, and it pickles.

    Args:
        net: A Symbol, a Gluon Block, or a bucketing `sym_gen(key)`. Parameters that have values keep them.
        loss: A Gluon loss, or a function `loss(outputs, *labels)`. Without one, a Symbol needs a loss layer, and a
            Block is called with the labels too and must return its loss first.
        initializer: Gives the other parameters their first values.
        arg_params: Values of parameters by name, as in Module.
        aux_params: The same for auxiliary states.
        data_names: The data inputs. By default `data`, or else the arguments that end in `data`.
        label_names: The label inputs. By default the arguments that end in `label`.
        fixed_param_names: Parameters that are not trained.
        allow_missing: Initialise the parameters that `arg_params` lacks.
        allow_extra: Ignore names in `arg_params` that the network lacks.
        default_bucket_key: By default the iterator's. That bucket must have every parameter, and is the one that is
            saved.
        sync_batch_norm: `False` gives each slice of a batch its own BatchNorm statistics, which is faster but not what
            one device computes. Saved files do not keep it.
    """

    _forms: Sequence[InputForm] = ()  # Of the data that it was trained on.

    def __init__(
        self,
        net: Any,
        *,
        loss: Any = None,
        initializer: Any = _UNIFORM,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        data_names: Sequence[str] | None = None,
        label_names: Sequence[str] | None = None,
        fixed_param_names: Sequence[str] = (),
        allow_missing: bool = False,
        allow_extra: bool = False,
        default_bucket_key: Any = None,
        sync_batch_norm: bool | None = None,
    ) -> None:
        if not callable(net) or isinstance(net, type):
            raise InputError(f"net must be a Symbol, a Gluon Block or a sym_gen function, not {net!r}")
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise InputError(f"loss must be a Gluon loss, such as mx.gluon.loss.L2Loss(), or a function, not {loss!r}")
        try:
            initializer = initializer if callable(initializer) else mx.init.create(initializer)
        except AssertionError as error:
            raise InputError(f"unknown initializer {initializer!r}. Pass one of mx.init's.") from error
        names = (_names(data_names), _names(label_names), _names(fixed_param_names) or ())
        options = ModelOptions(
            loss,
            initializer,
            *names,
            allow_missing,
            allow_extra,
            default_bucket_key,
            None if sync_batch_norm is None else bool(sync_batch_norm),
        )
        kind = BlockNet if isinstance(net, mx.gluon.Block) else SymbolNet
        self._net: SymbolNet | BlockNet = kind(net, options, arg_params, aux_params)
        self.schema: Schema | None = None  # How its training data were read.

    @property
    def net(self) -> Any:
        """The network. A Block holds the trained values itself. For a Symbol, each `fit` gives a new Model."""
        return self._net.source

    @property
    def symbol(self) -> Any:
        """The network as a Symbol, or None for a Block that cannot be traced."""
        return self._net.symbol

    @property
    def arg_params(self) -> dict[str, Any]:
        """The parameters' values by name."""
        return self._net.arg_params or {}

    @property
    def aux_params(self) -> dict[str, Any]:
        """The auxiliary states' values by name."""
        return self._net.aux_params or {}

    @property
    def sync_batch_norm(self) -> bool | None:
        """The setting of that name."""
        return self._net.options.sync_batch_norm

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The text labels that it was trained on, in the order of its outputs."""
        return self.schema.classes if self.schema else None

    @ending_passes()
    def predict(
        self, X: Any, *, batch_size: int = 128, layout: str = "auto", ctx: Any = None, raw: bool = False
    ) -> Any:
        """The outputs for each row: an array, or a list of arrays.

        Args:
            X: Any data that `Trainer.fit` takes.
            batch_size: Rows in one pass.
            layout: As in `Trainer.fit`.
            ctx: The device. By default the CPU.
            raw: Return the outputs of a model that was trained on text labels, and not those labels.
        """
        if ctx is not None and (
            not isinstance(ctx, mx.Context) or (ctx.device_type == "gpu" and ctx.device_id >= mx.context.num_gpus())
        ):
            raise InputError(f"ctx must be one device that this MXNet has, such as mx.cpu(), not {ctx!r}")
        ctx = ctx or mx.cpu()
        feed, program, values = self._for_prediction(X, batch_size, layout, is_for_gpu=ctx.device_type == "gpu")
        predictor = program.predictor(values, Device(ctx))
        seen = []
        first: Batch | None = None
        for number, batch in enumerate(checked_batches(feed, program.inputs)):
            seen.append(Seen.of(batch, predictor.run(batch, derive_seed(0, "evaluation", number)), None))
            first = first or batch
        rules = measure_outputs(program, predictor, first) if first and len(seen) > 1 else []
        return self._predictions(program, seen, rules, raw)

    @ending_passes()
    def score(
        self, X: Any, y: Any = None, *, eval_metric: Any = None, batch_size: int = 128, layout: str = "auto"
    ) -> dict[str, float]:
        """A dict from each metric's name to its value over all rows.

        Args:
            X, y, eval_metric, batch_size, layout: As in `Trainer.fit`.
        """
        feed = self._open(X, y, self.schema, batch_size=batch_size, layout=layout)
        program, values = self._for_scoring(feed)
        accumulator = MetricAccumulator(eval_metric, program)
        predictor = program.predictor(values, Device(), accumulator.meter.reading)
        for number, batch in enumerate(checked_batches(feed, program.inputs)):
            outcome = predictor.run(batch, derive_seed(0, "evaluation", number))
            seen = Seen.of(batch, outcome, accumulator.meter)
            accumulator.add([accumulator.meter.sums(batch, outcome)], [seen], [batch.rows])
        return accumulator.totals()

    def save(self, prefix: str | os.PathLike[str], epoch: int = 0) -> None:
        """Write MXNet's `prefix-symbol.json` and `prefix-0000.params`.

        Class and column names go into `prefix-schema.json`. A Block that cannot be traced gets only a file for
        `load_parameters`.

        Args:
            prefix: The start of the files' names.
            epoch: The number in the name of the `.params` file.
        """
        check_count("epoch", epoch, 0)
        symbol = self.symbol
        groups = {"arg": self.arg_params, "aux": self.aux_params}
        if not any(groups.values()):
            raise InputError("the model has no values to save yet. Train it first.")
        names = self._saved_names(symbol, [(kind, name) for kind, group in groups.items() for name in group])
        params = {
            names[name]: value.as_nd_ndarray()
            for group in groups.values()
            for name, value in group.items()
            if name in names
        }
        base = os.path.expanduser(prefix)
        try:
            Path(base).parent.mkdir(parents=True, exist_ok=True)
            with self._net.mode.active():
                if symbol is not None:
                    _replace(f"{base}-symbol.json", lambda path: symbol.save(path, remove_amp_cast=False))
                _replace(f"{base}-{epoch:04d}.params", lambda path: mx.nd.save(path, params))
            if (schema := self.schema) and schema != Schema():
                _replace(f"{base}-schema.json", lambda path: Path(path).write_text(schema.to_json(), "utf-8"))
            else:
                Path(f"{base}-schema.json").unlink(missing_ok=True)
        except (OSError, mx.MXNetError) as error:
            raise InputError(f"cannot save the model as {prefix}: {gist(error)}") from error

    @ending_passes()
    def export(self, path: str | os.PathLike[str], example: Any = None) -> None:
        """Write the network for inference: with no loss layer or label, and for any batch size.

        Args:
            path: A `.onnx` file, or else the prefix of MXNet's two files.
            example: A few rows to check the result on, as `predict` takes them. By default they are random, in the
                shape of the training data.
        """
        sample = self._example(example)
        program, values = self._net.for_evaluation(sample, None, is_scored=False, is_for_gpu=False)
        symbol = program.symbol
        if symbol is None:
            raise InputError(
                "the Block cannot be traced, so it cannot be exported. Make it a HybridBlock that computes with F."
            )
        weights = {tensor.name: np.asarray(value) for tensor, value in zip(program.layout.tensors, values)}
        predictor = program.predictor(values, Device())
        dense = [array.toarray() if is_sparse(array) else array for array in sample.batch.arrays]
        arrays = [np.asarray(array, each.dtype) for each, array in zip(program.inputs, dense)]
        with self._net.mode.active():
            export = files.Export(
                network=inference.for_inference(symbol, weights, sample.data_names),
                input_names=sample.data_names,
                example=Batch(arrays[: len(sample.data_names)], sample.batch.axes[: len(sample.data_names)]),
                is_guessed=example is None and not self._forms,
                predict=lambda batch: predictor.run(batch, 0).outputs,
                schema=self.schema or Schema(),
            )
            files.write(export, os.path.expanduser(path))

    def _example(self, given: Any) -> Sample:
        if given is not None:
            return self._open(given, None, self.schema, batch_size=4, layout="auto", labelled=False).sample()
        symbol = self.symbol
        names = self._net.signature.data or ("data",)
        return examples.made_up(symbol, self._forms or examples.guess_forms(symbol, self._net.held_values(), names))

    @classmethod
    def load(cls, prefix: str | os.PathLike[str], epoch: int | str | None = None, **options: Any) -> "Model":
        """Load what `save` or plain MXNet wrote, or a checkpoint.

        Args:
            prefix: The prefix of saved files, or a run's checkpoint folder or URI.
            epoch: A number, or for a run `"best"`. By default the newest.
            options: Arguments of `Model`.
        """
        if epoch not in (None, "best"):
            check_count("epoch", epoch, 0)
        if is_run_folder(prefix):
            return cls._load_checkpoint(Folder(prefix), epoch, options)
        if isinstance(epoch, str):
            raise InputError(f'"best" needs the folder of a run, and {prefix} is none')
        return cls._load_files(os.path.expanduser(prefix), epoch, options)

    @classmethod
    def _load_checkpoint(cls, folder: Folder, which: int | str | None, options: Mapping[str, Any]) -> "Model":
        found = models.find(folder, which, lambda text: warnings.warn(text, CheckpointWarning, stacklevel=2))
        forms = [InputForm(name, tuple(shape), dtype) for name, shape, dtype in found.manifest["run"].get("inputs", ())]
        named = {"data_names": [each.name for each in forms]} if forms else {}
        with tempfile.TemporaryDirectory(prefix="raymx-") as copied:
            model = cls._load_files(str(models.copy_model_files(folder, found, copied)), None, {**named, **options})
        model._forms = forms
        return model

    @classmethod
    def _load_files(cls, base: str, epoch: int | None, options: Mapping[str, Any]) -> "Model":
        symbol = load_symbol(f"{base}-symbol.json")
        epochs = saved_epochs(base)
        if not epochs or epoch not in (None, *epochs):
            wanted = "NNNN" if epoch is None else f"{epoch:04d}"
            raise InputError(f"there is no {base}-{wanted}.params. The saved epochs are: {listing(epochs) or 'none'}.")
        path = f"{base}-{epochs[-1] if epoch is None else epoch:04d}.params"
        try:
            mode = _mode_of(path)
            with mode.active():
                saved = mx.nd.load(path)
                symbol = load_symbol(f"{base}-symbol.json")  # Its unknown dimensions are marked as the mode has them.
        except (OSError, mx.MXNetError) as error:
            raise InputError(f"cannot read {path}, which may be truncated: {gist(error)}") from error
        if not isinstance(saved, dict):
            raise InputError(f"{path} holds arrays without names, so it is no model's parameters")
        groups: dict[str, Any] = {"arg_params": {}, "aux_params": {}}
        aux = set(symbol.list_auxiliary_states())
        for key, value in saved.items():
            name = re.sub("^(arg|aux):", "", key)
            groups["aux_params" if name in aux else "arg_params"][name] = value
        with mode.active():
            model = cls(symbol, **{**groups, **options})
        if os.path.exists(f"{base}-schema.json"):
            model.schema = Schema.from_json(Path(f"{base}-schema.json").read_text("utf-8"), f"{base}-schema.json")
        return model

    # The rest is shared with Trainer, which does the same over its workers.

    def _open(self, X: Any, y: Any, schema: Schema | None, *, is_trained: bool = False, **how: Any) -> Feed:
        self._net.use_bucket(getattr(X, "default_bucket_key", None))
        return open_feed(X, y, self._net.signature if is_trained else self._net.evaluation_signature, schema, **how)

    def _for_training(
        self, feed: Feed, seed: int, *, is_for_gpu: bool, cuts_tables: bool = False
    ) -> tuple[Program, list[Any]]:
        self._require_labels(feed)
        prepared = self._net.for_training(feed.sample(), seed, is_for_gpu=is_for_gpu, cuts_tables=cuts_tables)
        return _checked(feed, *prepared)

    def _for_scoring(
        self, feed: Feed, values: Mapping[str, np.ndarray] | None = None, *, is_for_gpu: bool = False
    ) -> tuple[Program, list[np.ndarray]]:
        self._require_labels(feed)
        return _checked(feed, *self._net.for_evaluation(feed.sample(), values, is_scored=True, is_for_gpu=is_for_gpu))

    def _require_labels(self, feed: Feed) -> None:
        wanted = self._net.signature.labels
        loss = self._net.options.loss
        loss_takes_one = loss is not None and nets.labels_taken(loss) != 0 and self._net.options.label_names != ()
        if not feed.sample().label_names and (wanted or loss_takes_one):
            names = listing(wanted or ()) or "a label for its loss"
            raise InputError(
                f"the data have no labels, but the network needs {names}. Pass y, or batches of (data, label)."
            )

    def _with_values(self, program: Program, values: Iterable[np.ndarray], schema: Schema | None) -> "Model":
        model = copy.copy(self)
        model._net = self._net.with_values(program.layout, values)
        model.schema = schema
        model._forms = program.data_forms
        return model

    def _saved_names(self, symbol: Any, parameters: Sequence[tuple[str, str]]) -> dict[str, str]:
        """Each parameter's key in a .params file. A Block with no symbol gets those of `save_parameters`."""
        if symbol is None:
            return gluon_blocks.structural_names(self.net)
        used = set(symbol.list_inputs())
        return {name: f"{kind}:{name}" for kind, name in parameters if name in used}

    def _for_prediction(
        self, X: Any, batch_size: int, layout: str, *, is_for_gpu: bool
    ) -> tuple[Feed, Program, list[np.ndarray]]:
        def attempt(layout: str) -> tuple[Feed, Program, list[np.ndarray]]:
            feed = self._open(X, None, self.schema, batch_size=batch_size, layout=layout, labelled=False)
            prepared = self._net.for_evaluation(feed.sample(), None, is_scored=False, is_for_gpu=is_for_gpu)
            return feed, *_checked(feed, *prepared)

        try:
            return attempt(layout)
        except InputError as as_rows:
            if layout != "auto" or getattr(X, "ndim", 0) < 2:
                raise
            try:
                return attempt("colmajor")
            except InputError:
                raise as_rows from None

    def _predictions(self, program: Program, seen: Sequence[Seen], rules: Sequence[RowRule], raw: bool) -> Any:
        rows = [each.rows for each in seen]
        by_output = zip(*(each.outputs for each in seen))
        try:
            outputs = [
                concatenate(rule, arrays, rows) for rule, arrays in zip(rules or itertools.repeat(RowRule()), by_output)
            ]
        except ValueError as error:
            raise InputError(f"the batches' outputs differ in shape; predict one shape at a time ({error})") from error
        outputs[0] = program.as_classes(outputs[0], None if raw else self.classes)
        return outputs[0] if len(outputs) == 1 else outputs


def _checked(feed: Feed, program: Program, values: list[np.ndarray]) -> tuple[Program, list[np.ndarray]]:
    if isinstance(feed, RowFeed):
        feed.check(program.inputs)
    return program, values


def is_run_folder(path: str | os.PathLike[str]) -> bool:
    """Unless it is the prefix of a saved model too."""
    base = os.path.expanduser(path)
    return "://" in base or (os.path.isdir(base) and not os.path.exists(f"{base}-symbol.json"))


def load_symbol(path: str) -> Any:
    try:
        with filtered_stderr():
            return mx.sym.load_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, mx.MXNetError) as error:
        raise InputError(f"cannot read the symbol {path}: {gist(error)[:300]}") from error


def _mode_of(path: str) -> NumpyMode:
    """MXNet loads a .params file only in the mode that it was saved in."""
    with open(path, "rb") as file:
        header = file.read(28)
    if (arrays := int.from_bytes(header[16:24], "little")) > os.path.getsize(path):  # MXNet would make room for all.
        raise InputError(f"{path} is damaged, or is no .params file: its header claims {arrays} arrays")
    has_numpy_shapes = header[24:] == _NUMPY_ARRAY_MAGIC
    return NumpyMode(has_numpy_shapes, has_numpy_shapes and NumpyMode.current().arrays)


def saved_epochs(prefix: str) -> list[int]:
    found = (re.fullmatch(r"-(\d{4,})\.params", path[len(prefix) :]) for path in glob.glob(f"{glob.escape(prefix)}-*"))
    return sorted(int(match[1]) for match in found if match)


def _replace(path: str, write: Any) -> None:
    """A failed write leaves the file that was there."""
    partial = f"{path}.partial"
    try:
        write(partial)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
