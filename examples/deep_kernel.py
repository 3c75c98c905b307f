"""Train a small network inside a kernel, through the evidence, and pick a batch with it.

The evidence does not stop a network from overfitting. With hundreds of weights to move, it can put rows with like
labels side by side, until the noise seems to vanish and the intervals are far too narrow. Two things guard against
that here: a prior that keeps the weights near their start, and stopping at the step that predicts some held-back
labels best.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlinreg as jlr
from jaxlinreg.kernels import Composed, Matern

N_INPUTS = 8
N_LABELS = 200
N_HELD_BACK = 40
N_STEPS = 600


def network(params, x):
    (first, bias), last = params
    return jnp.tanh(x @ first + bias) @ last


def model_of(state):
    params, log_alpha, log_beta = state
    kernel = Composed(Matern(1.0), jlr.basis.Function(network, params))
    return jlr.Model(kernel, alpha=jnp.exp(log_alpha), beta=jnp.exp(log_beta))


def log_density(belief, x, y):
    found = jlr.predict(belief, x)
    return jax.scipy.stats.norm.logpdf(y, found.mean, jnp.sqrt(found.variance)).mean()


@jax.jit
def trained(start, x, y, prior_precision):
    """The states after every step, and how well each predicts the labels that are held back."""
    adam = optax.adam(0.02)
    held_back, used = (x[:N_HELD_BACK], y[:N_HELD_BACK]), (x[N_HELD_BACK:], y[N_HELD_BACK:])

    def loss(state):
        moved = optax.tree_utils.tree_sub(state[0], start[0])
        return prior_precision * optax.tree_utils.tree_vdot(moved, moved) / 2 - jlr.log_evidence(model_of(state), *used)

    def step(carry, _):
        state, memory = carry
        updates, memory = adam.update(jax.grad(loss)(state), memory)
        state = optax.apply_updates(state, updates)
        return (state, memory), (state, log_density(jlr.condition(model_of(state), *used), *held_back))

    return jax.lax.scan(step, (start, adam.init(start)), length=N_STEPS)[1]


def main():
    rng = np.random.default_rng(0)
    pool = rng.normal(size=(4000, N_INPUTS))
    hidden = pool @ rng.normal(size=(N_INPUTS, 2)) / N_INPUTS**0.5  # the labels depend on two mixtures of the inputs
    labels = np.sin(2 * hidden[:, 0]) + np.abs(hidden[:, 1]) - 0.8 + 0.2 * rng.normal(size=len(pool))
    x, y = pool[:N_LABELS], labels[:N_LABELS]
    first = rng.normal(size=(N_INPUTS, 32)) / (2 * N_INPUTS**0.5), np.zeros(32)
    start = (first, rng.normal(size=(32, 4)) / 32**0.5), np.float64(0), np.float64(2)

    def belief_at(states, step):
        return jlr.condition(model_of(jax.tree.map(lambda leaf: leaf[step], states)), x, y)

    beliefs = {"fit": jlr.fit(x, y), "network, unguarded": belief_at(trained(start, x, y, 0.0)[0], -1)}
    states, fits = trained(start, x, y, 30.0)
    beliefs["network, guarded"] = belief_at(states, fits.argmax())

    print(f"{'On held-out rows':<22}{'error':>7}{'95% intervals cover':>22}")
    for name, belief in beliefs.items():
        found = jlr.predict(belief, pool[2000:])
        errors = np.asarray(found.mean) - labels[2000:]
        coverage = np.mean(np.abs(errors) < 1.96 * np.sqrt(found.variance))
        print(f"{name:<22}{np.sqrt(np.mean(errors**2)):>7.3f}{coverage:>22.3f}")

    picks = jlr.select(beliefs["network, guarded"], pool[N_LABELS:2000], 10, criterion=jlr.criteria.IOptimal())
    print("Rows to label next:", (N_LABELS + picks.indices).tolist())


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
