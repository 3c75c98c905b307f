"""Active learning for a network: pick rows by its sketched gradients, retrain, and compare with random rows.

The table is generated, unless you give a numeric CSV with a header and the target in its last column.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from select_batch import generated, read

import jaxlinreg as jlr

BATCH = 32
ROUNDS = 3
WIDTH = 64
Params = dict[str, jax.Array]


def network(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.silu(jax.nn.silu(x @ params["first"] + params["bias"]) @ params["second"]) @ params["last"]


@jax.jit
def trained(x: jax.Array, y: jax.Array, labelled: jax.Array) -> Params:
    shapes = {"first": (x.shape[1], WIDTH), "bias": (WIDTH,), "second": (WIDTH, WIDTH), "last": (WIDTH,)}
    pairs = zip(shapes.items(), jax.random.split(jax.random.key(0), 4), strict=True)
    params = {name: jax.random.normal(key, shape) / shape[0] ** 0.5 for (name, shape), key in pairs}
    optimizer = optax.adam(0.01)

    def step(_: int, state: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        slopes = jax.grad(lambda params: jnp.mean(jnp.square(network(params, x[labelled]) - y[labelled])))(state[0])
        moves, memory = optimizer.update(slopes, state[1])
        return optax.apply_updates(state[0], moves), memory

    return jax.lax.fori_loop(0, 500, step, (params, optimizer.init(params)))[0]


def main() -> None:
    rng = np.random.default_rng(0)
    x, y, _ = read(sys.argv[1]) if len(sys.argv) > 1 else generated(4000, rng)
    x, y = ((part - part.mean(0)) / np.where(np.ptp(part, axis=0) > 0, part.std(0), 1) for part in (x, y))
    test, pool = np.split(rng.permutation(len(x)), [len(x) // 4])
    chosen = np.arange(BATCH)
    total = BATCH * (ROUNDS + 1)
    if len(pool) < total:
        sys.exit(f"error: this needs {total} rows to label, and a quarter more to test on.")
    for _ in range(ROUNDS):
        params = trained(x, y, np.resize(pool[chosen], total))  # repeats keep the shape, and so the compiled program
        model = jlr.Model(jlr.basis.Gradient(network, params, jax.random.key(1), 256), beta=100.0)
        mask = ~np.isin(np.arange(len(pool)), chosen)
        batch = jlr.select(model, x[pool], BATCH, criterion=jlr.criteria.IOptimal(), pending=x[pool[chosen]], mask=mask)
        chosen = np.append(chosen, batch.indices)
    for name, rows in (("chosen", pool[chosen]), ("random", pool[:total])):
        error = np.sqrt(np.mean(np.square(network(trained(x, y, rows), x[test]) - y[test])))
        print(f"Test error with {total} {name} labels, over the target's spread: {error:.3f}")


if __name__ == "__main__":
    main()
