"""A process of its own, since JAX's threads do not survive the forks of other tests."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import parablob
from flax import nnx
from flax.training.train_state import TrainState

path = sys.argv[1]
jax.config.update("jax_num_cpu_devices", 2)
layer, rule, inputs = nn.Dense(4), optax.adamw(0.1), jnp.ones((2, 4))


def fresh(seed):
    key = jax.random.key(seed)
    state = TrainState.create(apply_fn=layer.apply, params=layer.init(key, inputs), tx=rule)
    return {"train": state, "key": key}


def step(run):
    key, used = jax.random.split(run["key"])
    noisy = inputs + jax.random.normal(used, inputs.shape)
    grads = jax.grad(lambda params: layer.apply(params, noisy).sum() ** 2)(run["train"].params)
    return {"train": run["train"].apply_gradients(grads=grads), "key": key}


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert type(x) is type(y) and np.all(x == y), (x, y)
        assert getattr(x, "dtype", None) == getattr(y, "dtype", None)


run = step(step(fresh(0)))
parablob.save(run, path)
assert_same(step(parablob.load(path, like=fresh(1))), step(run))
assert_same(parablob.load(path)["key"], run["key"])

kinds = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.complex64, jnp.bool_)
arrays = [jnp.arange(6).astype(kind) for kind in kinds] + [jax.random.key(1, impl="rbg")]
parablob.save(arrays, path)
assert_same(parablob.load(path), arrays)
parablob.save([np.ones(2, "f4")], path)
assert isinstance(parablob.load(path, framework="jax")[0], jax.Array)

halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
parablob.save({"w": jax.device_put(jnp.arange(8.0), halves)}, path)
loaded = parablob.load(path, like={"w": jax.ShapeDtypeStruct((8,), "float32", sharding=halves)})
assert loaded["w"].sharding == halves and loaded["w"].tolist() == list(range(8))
try:
    parablob.load(path, like={"w": jnp.zeros(9)})
except parablob.MismatchError:
    pass
else:
    raise AssertionError("another shape was taken")

saved, other = (nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
parablob.save(saved, path)
assert_same(parablob.load(path, like=other), saved)
