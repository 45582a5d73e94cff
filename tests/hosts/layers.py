"""The job's sibling module. It is on the head alone, so the workers have only what raymx ships."""

import mxnet as mx


class Halve(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] / 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] / 2)


@mx.operator.register("halve")
class HalveProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Halve()


def network():
    hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=400, name="fc1"), name="bn")
    scores = mx.sym.FullyConnected(mx.sym.Dropout(mx.sym.relu(hidden)), num_hidden=3, name="fc2")
    return mx.sym.SoftmaxOutput(mx.sym.Custom(scores, op_type="halve"), name="softmax")
