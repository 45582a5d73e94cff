"""`Module.fit` and Gluon's `Estimator.fit` with resumable loops. They call the same methods as MXNet's."""

import functools
import inspect
import itertools
import time
from argparse import Namespace
from importlib import import_module
from typing import Any

import mxnet as mx

from raymx.loops import resumable
from raymx.mxnet_private import learners, patches
from raymx.settings import callback_list


def install() -> None:
    estimator = import_module("mxnet.gluon.contrib.estimator").Estimator
    patches.replace(mx.mod.BaseModule, "fit", _in_place_of(mx.mod.BaseModule.fit, _fit_module))
    patches.replace(estimator, "fit", _in_place_of(estimator.fit, _fit_estimator))


def _in_place_of(original: Any, own: Any) -> Any:
    """`own` gets MXNet's arguments, with MXNet's defaults. It leaves a call that is wrong to MXNet."""

    @functools.wraps(original)
    def fit(self: Any, *arguments: Any, **options: Any) -> None:
        bound = inspect.signature(original).bind(self, *arguments, **options)
        bound.apply_defaults()
        given = Namespace(**{name: each for name, each in bound.arguments.items() if name != "self"})
        if own(self, given) is NotImplemented:
            original(self, *arguments, **options)

    return fit


def _fit_module(self: Any, given: Namespace) -> Any:
    if given.num_epoch is None:
        return NotImplemented
    train_data = given.train_data
    self.bind(train_data.provide_data, train_data.provide_label, for_training=True, force_rebind=given.force_rebind)
    if given.monitor is not None:
        self.install_monitor(given.monitor)
    starts = {name: getattr(given, name) for name in ("arg_params", "aux_params", "allow_missing", "force_init")}
    self.init_params(initializer=given.initializer, **starts)
    self.init_optimizer(kvstore=given.kvstore, optimizer=given.optimizer, optimizer_params=given.optimizer_params)
    validation_metric = given.eval_metric if given.validation_metric is None else given.validation_metric
    eval_metric = mx.metric.create(given.eval_metric)
    for epoch in resumable(range(given.begin_epoch, given.num_epoch)):
        began = time.time()
        eval_metric.reset()
        for nbatch, data_batch in resumable(enumerate(train_data)):
            _module_step(self, given, eval_metric, epoch, nbatch, data_batch)
        for name, value in eval_metric.get_global_name_value():
            self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
        self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.time() - began)
        arg_params, aux_params = self.get_params()
        self.set_params(arg_params, aux_params)  # Each device had aux states of its own.
        for callback in callback_list("epoch_end_callback", given.epoch_end_callback):
            callback(epoch, self.symbol, arg_params, aux_params)
        if given.eval_data is not None:
            callbacks = {
                "score_end_callback": given.eval_end_callback,
                "batch_end_callback": given.eval_batch_end_callback,
            }
            for name, value in self.score(given.eval_data, validation_metric, epoch=epoch, **callbacks):
                self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)
        train_data.reset()
    return None


def _module_step(self: Any, given: Namespace, eval_metric: Any, epoch: int, nbatch: int, data_batch: Any) -> None:
    if nbatch:  # MXNet does not prepare an epoch's first batch.
        self.prepare(data_batch, sparse_row_id_fn=given.sparse_row_id_fn)
    if given.monitor is not None:
        given.monitor.tic()
    self.forward_backward(data_batch)
    self.update()
    if isinstance(data_batch, list):
        self.update_metric(eval_metric, [each.label for each in data_batch], pre_sliced=True)
    else:
        self.update_metric(eval_metric, data_batch.label)
    if given.monitor is not None:
        given.monitor.toc_print()
    for callback in callback_list("batch_end_callback", given.batch_end_callback):
        callback(mx.model.BatchEndParam(epoch, nbatch, eval_metric, vars(given) | locals()))


def _fit_estimator(self: Any, given: Namespace) -> Any:
    if not isinstance(given.train_data, mx.gluon.data.DataLoader) or bool(given.epochs) == bool(given.batches):
        return NotImplemented
    self.max_epoch = given.epochs
    self.max_batch = given.batches
    self.batch_axis = given.batch_axis
    handlers = learners.estimator_handlers(self, given.val_data, given.event_handlers)
    at_begin, at_epoch_begin, at_batch_begin, at_batch_end, at_epoch_end, at_end = handlers
    for handler in at_begin:
        handler.train_begin(self)
    for _ in resumable(itertools.count()):
        for handler in at_epoch_begin:
            handler.epoch_begin(self)
        for batch in resumable(given.train_data):
            for handler in at_batch_begin:
                handler.batch_begin(self, batch=batch)
            _, label, pred, loss = self.batch_processor.fit_batch(self, batch, given.batch_axis)
            stops = [each.batch_end(self, batch=batch, pred=pred, label=label, loss=loss) for each in at_batch_end]
            if any(stops):
                break
        stops = [handler.epoch_end(self) for handler in at_epoch_end]
        if any(stops):
            break
    for handler in at_end:
        handler.train_end(self)
    return None
