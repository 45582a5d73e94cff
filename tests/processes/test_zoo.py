"""GluonCV's and GluonTS's networks, with their own losses and metrics, against a plain Gluon loop."""

import mxnet as mx
import numpy as np
import pytest

import raymx
from raymx.mxnet_private import gluon_parameters
from raymx.network.graph import Graph, as_in_inference
from tests.support.nets import local, raymx_warnings
from tests.support.oracle import values_of

pytestmark = pytest.mark.zoo
SIZE = 96
SGD = {"learning_rate": 1e-4}
CLASSES = ["square", "bar"]
HOURLY = {"freq": "h", "prediction_length": 6}
ESTIMATORS = {
    "DeepAREstimator": HOURLY | {"lags_seq": [1, 2], "num_cells": 8},
    "SimpleFeedForwardEstimator": {"prediction_length": 6},
    "WaveNetEstimator": HOURLY
    | {"n_residue": 4, "n_skip": 4, "dilation_depth": 2, "num_bins": 16, "train_window_length": 12},
    "TransformerEstimator": HOURLY | {"lags_seq": [1, 2], "model_dim": 8, "num_heads": 2},
    "MQCNNEstimator": HOURLY | {"channels_seq": [4, 4], "dilation_seq": [1, 2], "kernel_size_seq": [2, 2]},
    "NBEATSEstimator": HOURLY | {"num_stacks": 2, "widths": [8]},
    "DeepStateEstimator": HOURLY | {"cardinality": [1], "use_feat_static_cat": False, "num_cells": 4, "past_length": 8},
    "DeepFactorEstimator": HOURLY | {"num_hidden_global": 4, "num_factors": 2},
    "TemporalFusionTransformerEstimator": HOURLY | {"hidden_dim": 8, "num_heads": 2},
}


def scenes(rows=8):
    """Pictures with one or two bright boxes, and labels of a box, a class and a flag for each."""
    random = np.random.RandomState(0)
    items = []
    for row in range(rows):
        image = random.randint(60, size=(SIZE, SIZE, 3)).astype("uint8")
        boxes = []
        for kind in range(1 + row % 2):
            left, top = random.randint(SIZE // 2, size=2)
            boxes.append([left, top, left + 40, top + 40 - 20 * kind, kind, 0])
            image[top : boxes[-1][3], left : left + 40] = 250 - 90 * kind
        items.append((mx.nd.array(image, dtype="uint8"), np.array(boxes, "float32")))
    return mx.gluon.data.SimpleDataset(items)


def without_statistics(block):
    if isinstance(block, mx.gluon.nn.BatchNorm):
        block._kwargs["use_global_stats"] = True
    elif isinstance(block, mx.gluon.SymbolBlock):
        graph = Graph(block._cached_graph[1])
        graph.rewrite(as_in_inference)
        block._cached_graph = (block._cached_graph[0], graph.symbol())


def without_dropout(block):
    """Each slice would draw masks of its own."""
    vars(block).update(
        {name: 0 for name in ("_rate", "_dropout", "zoneout_states", "zoneout_outputs") if name in vars(block)}
    )


def twins(make, sample, prepare=without_dropout):
    """Two networks with the same weights."""
    nets = []
    for _ in range(2):
        mx.random.seed(0)
        net = make()
        net.apply(prepare)
        net.initialize()
        net(*sample)
        nets.append(net)
    for source, target in zip(*(net.collect_params().values() for net in nets)):
        gluon_parameters.assign(target, source.data())
    return nets


def plain_loop(net, batches, losses_of, step):
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", SGD)
    for batch in batches:
        with mx.autograd.record():
            losses = losses_of(*batch)
        mx.autograd.backward(losses)
        trainer.step(step, ignore_stale_grad=True)


def assert_same_steps(net, oracle, before):
    got, expected = (
        np.concatenate([(each - before[at]).ravel() for at, each in values_of(n).items()]) for n in (net, oracle)
    )
    assert 0 < np.linalg.norm(expected) < np.inf
    assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(expected)


def detection_data(train_transform, val_transform):
    from gluoncv.data.batchify import Pad, Stack, Tuple

    np.random.seed(0)
    rows = mx.gluon.data.SimpleDataset(list(scenes().transform(train_transform)))
    held_out = mx.gluon.data.DataLoader(
        scenes().transform(val_transform), 4, batchify_fn=Tuple(Stack(), Pad(pad_val=-1))
    )
    return rows, held_out


def assert_same_mean_precision(epoch, net, held_out):
    from gluoncv.utils.metrics import VOC07MApMetric

    metric = VOC07MApMetric(0.05, CLASSES)
    for images, truth in held_out:
        ids, scores, boxes = net(images.copyto(mx.cpu()))
        metric.update(boxes, ids, scores, truth[:, :, :4], truth[:, :, 4:5], truth[:, :, 5:6])
    assert epoch["val-mAP"] == pytest.approx(metric.get()[1][-1], rel=1e-3) and epoch["val-mAP"] > 0


def test_ssd():
    from gluoncv import loss, model_zoo
    from gluoncv.data.transforms.presets import ssd
    from gluoncv.utils.metrics import VOC07MApMetric

    image = mx.nd.zeros((1, 3, SIZE, SIZE))
    # Its last layers have one value for each row. With statistics of so few, rounding alone moves a step by 5%.
    net, oracle = twins(
        lambda: model_zoo.ssd_300_mobilenet0_25_custom(CLASSES, pretrained_base=False), [image], without_statistics
    )
    # GluonCV draws the extra layers' variances at random, and half come out negative. MXNet overwrites their gammas.
    for each in (net, oracle):
        for parameter in each.collect_params(".*(moving_var|expand.*gamma)").values():
            gluon_parameters.assign(parameter, mx.nd.ones(parameter.shape))
    with mx.autograd.train_mode():
        anchors = oracle(image)[2]
    rows, held_out = detection_data(
        ssd.SSDDefaultTrainTransform(SIZE, SIZE, anchors), ssd.SSDDefaultValTransform(SIZE, SIZE)
    )
    multibox = loss.SSDMultiBoxLoss()
    before = values_of(net)
    net.hybridize(static_alloc=True, static_shape=True)
    model = raymx.Model(net, loss=lambda outputs, classes, boxes: multibox(*outputs[:2], classes, boxes))
    options = {"eval_data": held_out, "validation_metric": VOC07MApMetric(0.05, CLASSES), "shuffle": False}
    with raymx_warnings() as caught, raymx.Trainer(model, optimizer_params=SGD, workers=2, normalize_by=1) as trainer:
        (epoch,) = trainer.fit(rows, num_epoch=1, batch_size=4, **options).history
    assert caught == []
    assert epoch["train-loss"] == pytest.approx(epoch["train-loss-1"] + epoch["train-loss-2"])
    plain_loop(oracle, mx.gluon.data.DataLoader(rows, 4), lambda x, *targets: multibox(*oracle(x)[:2], *targets)[0], 1)
    assert_same_steps(net, oracle, before)
    assert_same_mean_precision(epoch, net, held_out)


def test_yolo():
    from gluoncv import model_zoo
    from gluoncv.data.batchify import Pad, Stack, Tuple
    from gluoncv.data.transforms.presets import yolo
    from gluoncv.utils.metrics import VOC07MApMetric

    image = mx.nd.zeros((1, 3, SIZE, SIZE))
    net, oracle = twins(lambda: model_zoo.yolo3_mobilenet0_25_custom(CLASSES, pretrained_base=False), [image])
    rows, held_out = detection_data(
        yolo.YOLO3DefaultTrainTransform(SIZE, SIZE, oracle), yolo.YOLO3DefaultValTransform(SIZE, SIZE)
    )
    rows = rows.transform(lambda image, *targets: (image, targets[-1], *targets[:-1]))  # As the network takes them.
    batchify = Tuple(Stack(), Pad(pad_val=-1), *[Stack()] * 5)
    before = values_of(net)
    net.hybridize()
    options = {"eval_data": held_out, "validation_metric": VOC07MApMetric(0.05, CLASSES), "shuffle": False}
    trainer = local(raymx.Model(net, loss=lambda losses: losses), optimizer_params=SGD)
    with raymx_warnings() as caught:
        (epoch,) = trainer.fit(rows, num_epoch=1, batch_size=4, batchify_fn=batchify, **options).history
    assert caught == []
    assert epoch["train-loss"] == pytest.approx(sum(epoch[f"train-loss-{part}"] for part in range(4)))
    plain_loop(oracle, mx.gluon.data.DataLoader(rows, 4, batchify_fn=batchify), lambda *batch: list(oracle(*batch)), 4)
    assert_same_steps(net, oracle, before)
    assert_same_mean_precision(epoch, net, held_out)


def test_fcn():
    from gluoncv import loss, model_zoo
    from gluoncv.utils.metrics import SegmentationMetric

    random = np.random.RandomState(0)
    images = random.randn(8, 3, 32, 32).astype("float32")
    masks = np.where(np.arange(32) < 4 * np.arange(8)[:, None, None], -1, images[:, 0] > 0).astype("float32")
    net, oracle = twins(
        lambda: model_zoo.FCN(2, "resnet50", pretrained_base=False, crop_size=32), [mx.nd.array(images[:1])]
    )
    criterion = loss.MixSoftmaxCrossEntropyLoss(aux=True)
    before = values_of(net)
    trainer = local(
        raymx.Model(net, loss=lambda outputs, mask: criterion(*outputs, mask)), optimizer_params=SGD, normalize_by=4
    )
    options = {"eval_data": (images, masks), "validation_metric": SegmentationMetric(2), "shuffle": False}
    with raymx_warnings() as caught:
        (epoch,) = trainer.fit(images, masks, num_epoch=1, batch_size=4, **options).history
    assert caught == []
    loader = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(images, masks), 4)
    plain_loop(oracle, loader, lambda x, mask: criterion(*oracle(x), mask), 4)
    assert_same_steps(net, oracle, before)
    metric = SegmentationMetric(2)
    metric.update(mx.nd.array(masks), net(mx.nd.array(images))[0])
    assert (epoch["val-pixAcc"], epoch["val-mIoU"]) == pytest.approx(metric.get(), rel=1e-3)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_gluonts(name):
    import gluonts.mx
    from gluonts.dataset.common import ListDataset
    from gluonts.mx.util import get_hybrid_forward_input_names

    np.random.seed(0)
    series = [level * (2 + np.sin(np.arange(96) / 4)) + np.random.rand(96) for level in range(1, 9)]
    dataset = ListDataset([{"start": "2020-01-01", "target": each} for each in series], freq="h")
    estimator = getattr(gluonts.mx, name)(batch_size=8, **ESTIMATORS[name])
    loader = iter(estimator.create_training_data_loader(estimator.create_transformation().apply(dataset)))
    names = get_hybrid_forward_input_names(type(estimator.create_training_network()))
    batches = [[batch[name] for name in names] for batch in (next(loader) for _ in range(3))]
    net, oracle = twins(estimator.create_training_network, batches[0])
    before = values_of(net)
    net.hybridize()
    trainer = local(raymx.Model(net, data_names=names), optimizer_params=SGD, normalize_by=8)
    with raymx_warnings() as caught:
        (epoch,) = trainer.fit([dict(zip(names, batch)) for batch in batches], num_epoch=1).history
    assert caught == [] and np.isfinite(epoch["train-loss"])
    plain_loop(
        oracle, batches, lambda *batch: output[0] if isinstance(output := oracle(*batch), list | tuple) else output, 8
    )
    assert_same_steps(net, oracle, before)
