"""Small networks and data."""

import contextlib
import warnings

import mxnet as mx
import numpy as np

import raymx

nn = mx.gluon.nn


def blobs(rows=50, features=6, classes=3, seed=0):
    random = np.random.RandomState(seed)
    y = random.randint(classes, size=rows)
    X = random.randn(rows, features) + np.random.RandomState(99).randn(classes, features)[y]
    return X.astype("float32"), y.astype("float32")


def images(rows=24, seed=0):
    X, y = blobs(rows, 3 * 8 * 8, seed=seed)
    return X.reshape(rows, 3, 8, 8), y


def logits(hidden=8, classes=3, data=None):
    x = mx.sym.FullyConnected(mx.sym.var("data") if data is None else data, num_hidden=hidden, name="fc1")
    return mx.sym.FullyConnected(mx.sym.tanh(x), num_hidden=classes, name="fc2")


def mlp(hidden=8, classes=3, **loss):
    return mx.sym.SoftmaxOutput(logits(hidden, classes), name="softmax", **loss)


def convnet():
    x = mx.sym.Convolution(mx.sym.var("data"), num_filter=16, kernel=(3, 3), name="conv1")
    x = mx.sym.Convolution(mx.sym.relu(x), num_filter=16, kernel=(3, 3), name="conv2")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.relu(x), num_hidden=3, name="fc"), name="softmax")


def touchy(hidden=700):
    """Its slices do not wait for each other, so in one process too they are spread over all workers."""
    return raymx.Model(touchy_symbol(hidden), sync_batch_norm=False)


def touchy_symbol(hidden=700):
    """BatchNorm and dropout, and weights enough for several blocks: any slip in a replay shows."""
    x = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=hidden, name="fc1")
    x = mx.sym.Dropout(mx.sym.relu(mx.sym.BatchNorm(x, name="bn")), p=0.3)
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=3, name="fc2"), name="softmax")


def one_weight():
    """Its gradient is the row's value."""
    weight = mx.sym.var("w_weight", shape=(1, 1), init=mx.init.Zero())
    return mx.sym.MakeLoss(mx.sym.FullyConnected(mx.sym.var("data"), weight, num_hidden=1, no_bias=True))


def row_counter(rows):
    """With `np.arange(rows)` as data and `counting` as the optimizer, its weights count the uses of each row."""
    weight = mx.sym.var("uses_weight", init=mx.init.Zero())
    return mx.sym.MakeLoss(-mx.sym.Embedding(mx.sym.var("data"), weight, input_dim=rows, output_dim=1))


counting = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 1.0, "rescale_grad": 1.0}}


def uses(model):
    return model.arg_params["uses_weight"].asnumpy().ravel().tolist()


def start_values(symbol, seed=1, **shapes):
    random = np.random.RandomState(seed)
    pairs = zip(symbol.list_arguments(), symbol.infer_shape(**shapes)[0])
    return {
        name: mx.nd.array(random.randn(*shape) * 0.3)
        for name, shape in pairs
        if name not in shapes and not name.endswith("label")
    }


def local(model, workers=2, fleet=True, **options):
    return raymx.Trainer(model, workers=workers, local_mode=fleet, verbose=False, **options)


def of_kind(events, kind):
    return [event for event in events if isinstance(event, kind)]


def notices(result):
    return [event.text for event in of_kind(result.events, raymx.events.Notice)]


@contextlib.contextmanager
def raymx_warnings():
    """Gives a list that collects raymx's own warnings, each as "Category: text"."""
    caught = []

    def show(message, category, *rest):
        if issubclass(category, raymx.RaymxWarning):
            caught.append(f"{category.__name__}: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        yield caught


def assert_warned_once(caught, *words):
    assert len(caught) == 1 and all(word in caught[0] for word in words), caught


def at_step(step, action):
    """A callback that acts once, after this step."""
    return lambda event: action() if isinstance(event, raymx.events.StepDone) and event.step == step else None
