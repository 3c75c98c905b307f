"""Run the other libraries' code in docs/coming-from.md, and check what the page says of them.

BoTorch and GPJax are in no extra, so their tests skip unless you install them. Their blocks are fenced as `py`, which
tests/test_docs.py does not run.
"""

import re

import jax
import numpy as np
import pytest
from sklearn.gaussian_process.kernels import ExpSineSquared

import jaxlinreg as jlr

from .reference import ROOT

SECTIONS = (ROOT / "docs" / "coming-from.md").read_text("utf-8").split("\n## ")
INPUTS = np.linspace(0, 2, 7)[:, None]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def blocks_of(section):
    return re.findall(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def run_task(monkeypatch):
    """Run a library's section on the page's data, and return the names that its block and ours define."""

    def run(library):
        monkeypatch.setattr(jax.config, "update", lambda *setting: None)  # Float64 must end with the test.
        (data,) = blocks_of(SECTIONS[0])
        (section,) = [section for section in SECTIONS if section.startswith(library)]
        their_block, our_block = blocks_of(section)
        exec(data + their_block, theirs := {})
        exec(data + our_block, ours := {"jlr": jlr})
        return theirs, ours

    return run


def our_periodic_kernel(width):
    return jlr.predict_covariance(jlr.Model(jlr.kernels.Periodic(1.3, width)), INPUTS, INPUTS)


def test_our_periodic_width_is_scikit_learns_length_scale():
    np.testing.assert_allclose(our_periodic_kernel(0.7), ExpSineSquared(0.7, 1.3)(INPUTS), rtol=1e-6)


def test_botorch_goes_to_the_same_peak_and_its_terms_translate(run_task):
    pytest.importorskip("botorch")
    import torch

    theirs, ours = run_task("BoTorch")
    gp, x, y, x_new, truth = (theirs[name] for name in ("gp", "x", "y", "x_new", "truth"))
    batches = theirs["candidates"].numpy(), np.asarray(ours["batch"])
    assert batches[0].shape == batches[1].shape == (4, 2)
    assert truth(batches[0]).max() > truth(x).max()
    np.testing.assert_allclose(*(batch[truth(batch).argmax()] for batch in batches), atol=0.1)

    # BoTorch's parameters are those of the standardised labels, and its default kernel has a variance of one.
    scale = y.std(ddof=1)
    model = jlr.Model(
        jlr.kernels.SquaredExponential(gp.covar_module.lengthscale.detach().numpy()[0]),
        alpha=1 / scale**2,
        beta=1 / (gp.likelihood.noise.item() * scale**2),
        prior_mean=y.mean() + scale * gp.mean_module.constant.item(),
    )
    prediction = jlr.predict(jlr.condition(model, x, y), x_new)
    with torch.no_grad():
        latent, noisy = gp.posterior(torch.tensor(x_new)), gp.posterior(torch.tensor(x_new), observation_noise=True)
        np.testing.assert_allclose(prediction.mean, latent.mean[:, 0], rtol=1e-6)
        np.testing.assert_allclose(prediction.latent_variance, latent.variance[:, 0], rtol=1e-6)
        np.testing.assert_allclose(prediction.variance, noisy.variance[:, 0], rtol=1e-6)


def test_our_periodic_width_is_the_root_of_gpytorchs_length_scale():
    gpytorch = pytest.importorskip("gpytorch")
    import torch

    kernel = gpytorch.kernels.PeriodicKernel().double().initialize(lengthscale=0.7**2, period_length=1.3)
    np.testing.assert_allclose(our_periodic_kernel(0.7), kernel(torch.tensor(INPUTS)).to_dense().detach(), rtol=1e-5)


def test_gpjax_reaches_the_same_posterior_and_its_terms_translate(run_task):
    gpx = pytest.importorskip("gpjax")
    theirs, ours = run_task("GPJax")
    gp, model, value = theirs["gp"], ours["trained"], gpx.parameters.val
    np.testing.assert_allclose(model.kernel.width, value(gp.prior.kernel.lengthscale), rtol=0.01)
    np.testing.assert_allclose(1 / model.alpha, value(gp.prior.kernel.variance), rtol=0.01)
    np.testing.assert_allclose(1 / model.beta, value(gp.likelihood.obs_stddev) ** 2, rtol=0.01)
    evidence = gpx.objectives.conjugate_mll(gp, theirs["data"])
    np.testing.assert_allclose(jlr.log_evidence(model, ours["x"], ours["y"]), evidence, atol=1e-3)

    prediction, latent = jlr.predict(ours["belief"], ours["x_new"]), theirs["posterior"](theirs["x_new"])
    np.testing.assert_allclose(prediction.mean, latent.mean, atol=1e-3)
    np.testing.assert_allclose(prediction.latent_variance, latent.variance, rtol=0.01)
    np.testing.assert_allclose(prediction.variance, gp.likelihood(latent).variance, rtol=0.01)

    assert ours["draws"].shape == theirs["draws"].T.shape == (1000, 5)
    standard_error = np.sqrt((ours["draws"].var(0) + theirs["draws"].var(1)) / 1000)
    assert (abs(ours["draws"].mean(0) - theirs["draws"].mean(1)) < 4 * standard_error).all()


def test_our_periodic_width_is_twice_gpjaxs_length_scale():
    kernel = pytest.importorskip("gpjax").kernels.Periodic(lengthscale=0.7 / 2, period=1.3)
    np.testing.assert_allclose(our_periodic_kernel(0.7), kernel.gram(INPUTS).as_matrix(), rtol=1e-6)
