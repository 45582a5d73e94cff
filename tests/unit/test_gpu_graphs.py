"""Graphs as a process on a GPU loads them."""

import mxnet as mx

from raymx.mxnet_private import gpus


def test_dropout_leaves_cudnn_in_a_graph_with_any_names():
    text = mx.sym.Dropout(mx.sym.var("größe"), name="drop").tojson()
    symbol = mx.sym.load_json(gpus._without_cudnn_dropout(text))
    assert symbol.list_arguments() == ["größe"] and symbol.attr_dict()["drop"]["cudnn_off"] == "True"
