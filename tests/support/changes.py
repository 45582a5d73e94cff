"""A Block's run under Trainer and in plain Gluon."""

import mxnet as mx

import raymx
from tests.support.nets import blobs, local

X, y = blobs(48)
FIT = {"num_epoch": 2, "batch_size": 12, "shuffle": False}
CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def sgd():
    scheduler = mx.lr_scheduler.CosineScheduler(20, base_lr=0.1)
    return mx.optimizer.SGD(learning_rate=0.1, momentum=0.9, wd=0.01, lr_scheduler=scheduler)


def plain(block, loss=CROSS_ENTROPY, optimizer=None, after_step=lambda step: None):
    trainer = mx.gluon.Trainer(block.collect_params(), optimizer or sgd(), kvstore=None)
    for step, start in enumerate([*range(0, 48, 12)] * 2, 1):
        with mx.autograd.record():
            cost = loss(block(mx.nd.array(X[start : start + 12])), mx.nd.array(y[start : start + 12]))
        cost.backward()
        trainer.step(12)
        mx.nd.waitall()
        after_step(step)
    return block


def fit(block, *callbacks, workers=3, loss=CROSS_ENTROPY, optimizer=None, **options):
    trainer = local(raymx.Model(block, loss=loss), workers, optimizer=optimizer or sgd(), **options)
    return trainer.fit(X, y, callbacks=callbacks, **FIT)
