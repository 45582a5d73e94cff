"""Searches for a learning rate with Ray Tune. Needs the `tune` extra.

A trial asks Tune for its workers' CPUs too, as the further bundles of its placement group. raymx puts the workers
there, so no trial can hold one CPU while it waits for another.
"""

import tempfile

import mxnet as mx
from ray import tune
from sklearn.datasets import load_digits

import raymx

WORKERS = 2


def trial(config: dict[str, float]) -> None:
    X, y = load_digits(return_X_y=True)
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=10, name="out"), name="softmax")

    def report(event: raymx.events.Event) -> None:
        if isinstance(event, raymx.events.EpochDone):
            tune.report(event.metrics)

    with raymx.Trainer(net, optimizer_params=config, workers=WORKERS, verbose=False) as trainer:
        trainer.fit(X[:1500] / 16, y[:1500], num_epoch=5, eval_data=(X[1500:] / 16, y[1500:]), callbacks=report)


with tempfile.TemporaryDirectory() as folder:
    results = tune.Tuner(
        tune.with_resources(trial, tune.PlacementGroupFactory([{}] + [{"CPU": 1}] * WORKERS)),
        param_space={"learning_rate": tune.grid_search([0.001, 1.0])},
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    best = results.get_best_result("val-accuracy", "max")
print(f"best learning rate {best.config['learning_rate']}")
print(f"accuracy {best.metrics['val-accuracy']:.4f}")
