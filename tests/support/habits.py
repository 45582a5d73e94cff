"""Habits of one-device scripts, in plain MXNet. Each returns arrays that it ends with."""

import logging
import random
import warnings
from unittest import mock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import raymx
from raymx import events
from tests.support import nets

X, y = nets.blobs(40)
CROSS_ENTROPY = gluon.loss.SoftmaxCrossEntropyLoss()
QUIET = logging.getLogger("habits")
SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def all_calls_pay():
    """These networks are tiny."""
    return mock.patch("raymx.one_device.plans.gain", lambda *arguments, **options: 2)


def plainly(habit, *arguments):
    """With what the three generators would give next, unless the habit uses Dropout."""
    mx.random.seed(0)
    np.random.seed(0)
    random.seed(0)
    with mx.name.NameManager():
        results = habit(*arguments)
    draws = [mx.nd.random.uniform().asscalar(), np.random.rand(), random.random()]
    return dict(
        enumerate([*(np.asarray(each.asnumpy() if hasattr(each, "asnumpy") else each) for each in results)])
    ) | {"draws": np.array(draws)}


def in_parallel(habit, *arguments, workers=3, fleet=True, callbacks=()):
    """Its results, and its events."""
    told = []
    with all_calls_pay(), raymx.parallel(workers, local_mode=fleet, callbacks=[told.append, *callbacks], verbose=False):
        return plainly(habit, *arguments), told


def notices(told):
    return [each.text for each in nets.of_kind(told, events.Notice)]


def weights(*blocks):
    mx.nd.waitall()
    return [each.data() for block in blocks for each in block.collect_params().values()]


def network(*middle, outputs=3, hybridizes=False, **flags):
    block = nn.HybridSequential()
    block.add(nn.Dense(8), *middle, nn.Activation("tanh"), nn.Dense(outputs))
    block.initialize(mx.init.Xavier())
    block.hybridize(hybridizes, **flags)
    return block


def batches(**options):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(X, y), 12, **options)


def train(block, loss_of=None, *, after=lambda step: None, optimizer="sgd", settings=SGD, **step_options):
    trainer = gluon.Trainer(block.collect_params(), optimizer, settings)
    for step, (rows, labels) in enumerate([*batches(shuffle=True), *batches()]):
        with autograd.record():
            cost = loss_of(rows, labels) if loss_of else CROSS_ENTROPY(block(rows), labels)
        cost.backward()
        trainer.step(len(rows), **step_options)
        mx.nd.waitall()
        after(step)
    return weights(block)


# Habits that take `hybridizes`.


def batch_norm_and_inference(hybridizes):
    block = network(nn.BatchNorm(), hybridizes=hybridizes, static_alloc=True)
    seen = []
    return [*train(block, after=lambda step: seen.append(block(mx.nd.array(X)))), *seen]


def convolutions_between_inference(hybridizes):
    """oneDNN reorders a convolution's weights for inference, and gives its gradients in a layout of its own."""
    first, second = nn.HybridSequential(), nn.HybridSequential()
    first.add(nn.Conv2D(16, 3), nn.BatchNorm(), nn.Activation("relu"))
    second.add(nn.Conv2D(16, 3), nn.GlobalAvgPool2D(), nn.Dense(3))
    kernel = mx.nd.random.normal(shape=(16, 16, 1, 1)) / 4
    both = gluon.ParameterDict()
    for each in (first, second):
        each.initialize(mx.init.Xavier())
        each.hybridize(hybridizes)
        both.update(each.collect_params())
    images, labels = map(mx.nd.array, nets.images(12))
    trainer = gluon.Trainer(both, "sgd", SGD)
    seen = []

    def scores():
        return second(mx.nd.Convolution(first(images), kernel, kernel=(1, 1), num_filter=16, no_bias=True))

    for _ in range(3):
        with autograd.record():
            cost = CROSS_ENTROPY(scores(), labels)
        cost.backward()
        trainer.step(12)
        mx.nd.waitall()
        seen += [scores(), scores()]
    return [*weights(first, second), *seen]


def gan(hybridizes):
    """The generator's call gets its backward pass after the critic has changed."""
    maker, critic = network(nn.BatchNorm(), outputs=6, hybridizes=hybridizes), network(hybridizes=hybridizes)
    for_maker, for_critic = (gluon.Trainer(each.collect_params(), "sgd", SGD) for each in (maker, critic))
    for real, _ in batches():
        with autograd.record():
            fake = maker(mx.nd.random.normal(shape=(12, 6)))
            gap = critic(fake.detach()).mean() - critic(real).mean()
        gap.backward()
        for_critic.step(1)
        for each in critic.collect_params().values():
            each.set_data(each.data().clip(-0.5, 0.5))
        with autograd.record():
            score = -critic(fake).mean()
        score.backward()
        for_maker.step(1)
    return weights(maker, critic)


def weights_change_before_the_backward_pass(hybridizes):
    block = network(hybridizes=hybridizes)
    block(mx.nd.array(X))

    def loss_of(rows, labels):
        cost = CROSS_ENTROPY(block(rows), labels)
        with autograd.pause():
            block[2].weight.data().detach()[:] *= 0.9
        return cost

    return train(block, loss_of)


def gradients_of_inputs(hybridizes):
    block = network(nn.BatchNorm(use_global_stats=True), hybridizes=hybridizes)
    seen = []
    for rows, labels in batches():
        rows.attach_grad()
        with autograd.record(train_mode=False):
            cost = CROSS_ENTROPY(block(rows), labels)
        seen += autograd.grad(cost, [rows], retain_graph=True, train_mode=False)
        cost.backward(train_mode=False)
        seen += [rows.grad, *(each.grad().copy() for each in block.collect_params(".*weight").values())]
    return seen


def accumulation_and_two_backward_passes(hybridizes):
    block = network(hybridizes=hybridizes)
    block.collect_params().setattr("grad_req", "add")

    def loss_of(rows, labels):
        scores = block(rows)
        scores.square().backward(retain_graph=True)
        return CROSS_ENTROPY(scores + block(rows * 2), labels) + block[0].weight.data().square().sum()

    settings = {"learning_rate": 0.01}
    return train(block, loss_of, after=lambda step: step % 2 and block.collect_params().zero_grad(), settings=settings)


def freezing_and_loading(hybridizes):
    block = network(hybridizes=hybridizes)

    def change(step):
        block[0].collect_params().setattr("grad_req", "null" if step in (1, 2) else "write")
        if step == 4:
            block.collect_params().load_dict({name: each.data() / 2 for name, each in block.collect_params().items()})

    return train(block, after=change)


class Tempered(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.dense = nn.Dense(3)

    def hybrid_forward(self, F, x):
        return self.dense(x) / self.temperature * (2 if autograd.is_training() else 1)


def attributes_that_change(hybridizes):
    """A hybridized layer goes on with its first trace, also within a Block that is not hybridized."""
    block = nn.Sequential()
    block.add(nn.Dense(8, "tanh", in_units=6), Tempered())
    block[1].dense.weight.shape = (3, 8)
    block.initialize()
    block[1].hybridize(hybridizes)
    return [*train(block, after=lambda step: setattr(block[1], "temperature", step + 2)), block(mx.nd.array(X))]


class TwoHeads(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Dense(8, "tanh", in_units=6)
        self.heads = nn.HybridSequential()
        self.heads.add(*(nn.Dense(3, in_units=8) for _ in range(3)))

    def hybrid_forward(self, F, x):
        hidden = self.trunk(x)
        return self.heads[0](hidden), [self.heads[1](hidden), F.argmax(hidden, 1).astype("int32")]


def outputs_that_go_unused(hybridizes):
    """Weight decay and momentum pass over a weight whose gradient is stale, but not over one whose gradient is 0."""
    block = TwoHeads()
    block.initialize()
    block.hybridize(hybridizes)
    steps = iter(range(99))

    def loss_of(rows, labels):
        step = next(steps)
        first, (second, _) = block(rows)
        twice = block(rows + 1)[0] if step % 4 == 3 else 0
        return CROSS_ENTROPY(first + twice + (second if step % 2 == 0 else 0), labels)

    return train(block, loss_of, ignore_stale_grad=True)


def sparse_gradients(hybridizes):
    block = nn.HybridSequential()
    block.add(nn.Embedding(50, 4, sparse_grad=True), nn.Dense(3))
    block.initialize(mx.init.Xavier())
    block.hybridize(hybridizes)

    def loss_of(rows, labels):
        ids = (rows[:, :2].abs() * 10).floor()
        return CROSS_ENTROPY(block(ids) + block(ids + 1), labels)

    return train(block, loss_of, optimizer="adam", settings={"wd": 0.1})


class Language(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.lstm = gluon.rnn.LSTM(8, 2, input_size=8)
        self.out = nn.Dense(20, in_units=8, params=self.embed.params)

    def hybrid_forward(self, F, words, state):
        hidden, state = self.lstm(self.embed(words), state)
        return self.out(hidden.reshape((-1, 8))), state


def carried_state_with_time_first(hybridizes):
    block = Language()
    block.initialize(mx.init.Xavier())
    block.hybridize(hybridizes)
    text = mx.nd.array(np.random.randint(0, 20, (20, 6)))
    trainer = gluon.Trainer(block.collect_params(), "sgd", {"learning_rate": 1})
    state = block.lstm.begin_state(6)
    for start, stop in ((0, 6), (6, 9), (9, 11), (11, 19)):
        with autograd.record():
            state = state if start == 9 else [each.detach() for each in state]
            scores, state = block(text[start:stop] + 0, state)
            cost = CROSS_ENTROPY(scores, text[start + 1 : stop + 1].reshape(-1))
        cost.backward(retain_graph=True)
        gluon.utils.clip_global_norm([each.grad() for each in block.collect_params().values()], 1)
        trainer.step(cost.size)
    return [*weights(block), *state]


def rows_mixed_at_the_end(hybridizes):
    block = network(
        nn.BatchNorm(), nn.HybridLambda(lambda F, x: F.broadcast_sub(x, F.max(x, 0))), hybridizes=hybridizes
    )
    return train(block)


def numpy_mode(hybridizes):
    with mx.util.np_shape(), mx.util.np_array():
        block = network(nn.BatchNorm(), nn.HybridLambda(lambda F, x: x * 2), hybridizes=hybridizes)
        block.add(nn.HybridLambda(lambda F, x: (x**2).mean()))
        trainer = gluon.Trainer(block.collect_params(), "sgd", SGD)
        for rows, _ in batches():
            with autograd.record():
                cost = block(rows)
            cost.backward()
            trainer.step(1)
            mx.nd.waitall()
        return [each.asnumpy() for each in [*weights(block), cost]]


def estimator(hybridizes):
    from mxnet.gluon.contrib.estimator import Estimator

    block = network(hybridizes=hybridizes)
    fitter = Estimator(block, CROSS_ENTROPY, trainer=gluon.Trainer(block.collect_params(), "sgd"), context=mx.cpu())
    fitter.logger.disabled = True
    fitter.fit(raymx.shard(batches(shuffle=True)), batches(), epochs=2)
    return [*weights(block), *(each.get()[1] for each in fitter.train_metrics + fitter.val_metrics)]


def two_devices(hybridizes):
    devices = [mx.cpu(0), mx.cpu(1)]
    block = nn.Dense(3, in_units=6)
    block.initialize(ctx=devices)
    block.hybridize(hybridizes)
    trainer = gluon.Trainer(block.collect_params(), "sgd", SGD)
    for rows, _ in batches():
        with autograd.record():
            costs = [block(part).square() for part in gluon.utils.split_and_load(rows, devices)]
        autograd.backward(costs)
        trainer.step(len(rows))
    return [block.weight.data(device) for device in devices]


def float64(hybridizes):
    block = network(hybridizes=hybridizes)
    block.cast("float64")
    return train(block, lambda rows, labels: CROSS_ENTROPY(block(rows.astype("float64")), labels.astype("float64")))


GLUON = [batch_norm_and_inference, convolutions_between_inference, gan, weights_change_before_the_backward_pass]
GLUON += [gradients_of_inputs, accumulation_and_two_backward_passes, freezing_and_loading, attributes_that_change]
GLUON += [outputs_that_go_unused, sparse_gradients, carried_state_with_time_first, rows_mixed_at_the_end, numpy_mode]
GLUON += [estimator, two_devices, float64]


# Modules.


def parameters_of(module):
    mx.nd.waitall()
    return [value for part in module.get_params() for _, value in sorted(part.items())]


def symbol(**loss):
    hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8), fix_gamma=False)
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden.tanh(), num_hidden=3), name="softmax", **loss)


def module_fit(**loss):
    module = mx.mod.Module(symbol(**loss), logger=QUIET)
    rows = mx.io.NDArrayIter(X, y, 12, shuffle=True)
    options = {
        "initializer": mx.init.Xavier(),
        "optimizer_params": SGD,
        "batch_end_callback": lambda _: mx.nd.waitall(),
    }
    module.fit(rows, mx.io.NDArrayIter(X, y, 12), num_epoch=2, **options)
    return [*parameters_of(module), module.predict(mx.io.NDArrayIter(X, y, 7))]


def module_that_counts_valid_labels():
    return module_fit(normalization="valid", use_ignore=True, ignore_label=1)


def chained_modules():
    """As in MXNet's DCGAN. The second is also taken back twice."""
    first = mx.mod.Module(nets.logits(classes=6), label_names=None, logger=QUIET)
    second = mx.mod.Module(nets.mlp(), logger=QUIET, fixed_param_names=["fc1_bias", "fc1_weight"])
    first.bind([("data", (10, 6))])
    second.bind([("data", (10, 6))], [("softmax_label", (10,))], inputs_need_grad=True, grad_req="add")
    for each in (first, second):
        each.init_params(mx.init.Xavier())
        each.init_optimizer(optimizer_params={"learning_rate": 0.02})
    for batch in mx.io.NDArrayIter(X, y, 10):
        first.forward(batch, is_train=True)
        second.forward(mx.io.DataBatch(first.get_outputs(), batch.label), is_train=True)
        second.backward()
        second.backward()
        first.backward(second.get_input_grads())
        for each in (first, second):
            each.update()
    first.forward(batch, is_train=False)
    first.backward([mx.nd.ones((10, 6))])
    first.update()
    return [*parameters_of(first), *parameters_of(second)]


def buckets():
    cell = mx.rnn.LSTMCell(8, prefix="lstm_")

    def sym_gen(length):
        embedded = mx.sym.Embedding(mx.sym.var("data"), input_dim=20, output_dim=8, name="embed")
        cell.reset()
        hidden, _ = cell.unroll(length, embedded, merge_outputs=True)
        scores = mx.sym.FullyConnected(hidden.reshape((-1, 8)), num_hidden=20, name="out")
        labels = mx.sym.var("softmax_label").reshape((-1,))
        return mx.sym.SoftmaxOutput(scores, labels, name="softmax"), ("data",), ("softmax_label",)

    sentences = [np.random.randint(1, 20, length).tolist() for length in [3, 5] * 12]
    module = mx.mod.BucketingModule(sym_gen, 5, logger=QUIET)
    rows = mx.rnn.BucketSentenceIter(sentences, 6, [3, 5], invalid_label=0)
    module.fit(rows, eval_metric=mx.metric.Perplexity(0), num_epoch=2, initializer=mx.init.Xavier())
    return parameters_of(module)


def sparse_module():
    embedded = mx.sym.Embedding(mx.sym.var("data"), input_dim=50, output_dim=3, sparse_grad=True)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(embedded.sum(1), name="softmax"), logger=QUIET)
    module.fit(mx.io.NDArrayIter(np.floor(abs(X) * 10), y, 10), num_epoch=1, optimizer_params=SGD)
    return parameters_of(module)


def feed_forward():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = mx.model.FeedForward(nets.mlp(), num_epoch=2, numpy_batch_size=10, learning_rate=0.1)
        model.fit(X, y, logger=QUIET)
    return [*(value for _, value in sorted(model.arg_params.items())), model.predict(X)]


MODULES = [module_fit, module_that_counts_valid_labels, chained_modules, buckets, sparse_module, feed_forward]
