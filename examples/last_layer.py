"""Train a small network through the evidence. Its last layer is integrated out, so it comes with error bars."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlinreg as jlr


def hidden_layers(params, x):
    for weights, bias in params:
        x = jnp.tanh(x @ weights + bias)
    return x


def truth(x):
    return np.sin(3 * x) + (x > 0.8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw the fit before and after; it needs the plot extra")
    picture = parser.parse_args().plot
    rng = np.random.default_rng(0)
    x, test_x = rng.uniform(-2, 2, (2, 150))
    y = truth(x) + 0.1 * rng.normal(size=150)
    params = [(rng.normal(size=(n, 12)) / (2 * n**0.5), rng.normal(size=12) / 2) for n in (1, 12)]
    before = jlr.tune(jlr.Model(jlr.basis.Function(hidden_layers, params)), x, y).model

    # The evidence is an ordinary differentiable function, so any training loop will do.
    def model_of(state):
        return jlr.Model(jlr.basis.Function(hidden_layers, state[0]), alpha=jnp.exp(state[1]), beta=jnp.exp(state[2]))

    def step(carry, _):
        state, memory = carry
        updates, memory = adam.update(jax.grad(lambda state: -jlr.log_evidence(model_of(state), x, y))(state), memory)
        return (optax.apply_updates(state, updates), memory), None

    adam = optax.adam(0.02)
    start = jax.tree.map(jnp.float64, (params, 0.0, 2.0))
    after = model_of(jax.lax.scan(step, (start, adam.init(start)), length=500)[0][0])

    posteriors = {"random": jlr.condition(before, x, y), "trained": jlr.condition(after, x, y)}
    for name, posterior in posteriors.items():
        error = np.sqrt(np.mean(np.square(jlr.predict(posterior, test_x).mean - truth(test_x))))
        print(f"{name} features: log evidence {jlr.log_evidence(posterior.model, x, y):.1f}, test error {error:.3f}")
    if picture:
        import matplotlib.pyplot as plt

        figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
        for ax, (name, posterior) in zip(axes, posteriors.items(), strict=True):
            jlr.plot.predictive(posterior, np.linspace(-2.5, 2.5, 400), data=(x, y), ax=ax)
            ax.set(title=f"{name} features", ylim=(-2.5, 3))
        figure.savefig(picture)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # random features are nearly dependent
    main()
