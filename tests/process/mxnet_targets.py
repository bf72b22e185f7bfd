"""MXNet sides, for a worker that has no torch."""

import mxnet as mx

import closecall

S = mx.sym


def network(weights, eps=1e-5, slope=0.1, norm_eps=1e-5, half=False, tail=None):
    x = S.Convolution(S.var("x"), kernel=(3, 3), pad=(1, 1), num_filter=8, name="conv")
    x = S.BatchNorm(x, eps=eps, fix_gamma=False, name="bn")
    x = S.LeakyReLU(x, slope=slope, name="act")
    x = S.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max", name="pool")
    x = S.FullyConnected(S.Dropout(x, p=0.5), num_hidden=16, name="fc")
    if half:
        x = S.Cast(S.Cast(x, dtype="float16"), dtype="float32")
    x = S.LayerNorm(x, eps=norm_eps, name="norm")
    return closecall.MXNetSide(getattr(S, tail)(x) if tail else x, ["x"], weights=weights)


def gluon_dense(weight, bias):
    block = mx.gluon.nn.Dense(len(weight), activation="tanh", in_units=weight.shape[1])
    block.initialize()
    block.weight.set_data(mx.nd.array(weight))
    block.bias.set_data(mx.nd.array(bias))
    return closecall.MXNetSide(block(S.var("x")), ["x"], weights=block.collect_params())


def expressions(sources):
    """One output for each expression in the variables x, y and index."""
    names = {name: S.var(name) for name in ("x", "y", "index")}
    symbol = S.Group([eval(source, vars(S) | names) for source in sources])
    return closecall.MXNetSide(symbol, [name for name in names if name in symbol.list_inputs()])
