import io
import json
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg import basis, kernels

from .. import reference
from ..reference import ROOT, close

FIXTURES = ROOT / "tests" / "fixtures"
X = np.linspace(0, 1, 12)
Y = np.sin(5 * X)


def every_basis():
    return basis.Concat(
        basis.Identity(),
        basis.Constant(),
        basis.Polynomial(2),
        basis.Rescaled(basis.Legendre(2), 0.5, 0.5),
        basis.RBF([0.2, 0.8], 0.3),
        basis.Fourier(1, 2.0),
        basis.RandomFourier(jax.random.key(0), 1, 3, 0.5),
        basis.Wavelet(2, family="ricker"),
    )


def every_object():
    """What the fixture of each format version holds."""
    model = jlr.Model(every_basis(), alpha=0.5, beta=20.0)
    return {
        "posterior": jlr.condition(model, X, Y),
        "model": jlr.Model(basis.Polynomial(1), prior=jlr.gaussian.Gaussian([1.0, 2.0], [[2.0, 1.0], [1.0, 2.0]])),
        "fit": jlr.least_squares(basis.Polynomial(2), X, Y, ridge=0.1),
        "path": jlr.ridge_path(basis.Polynomial(2), X, Y, [0.1, 1.0]),
        "tuned": jlr.tune(jlr.Model(basis.Polynomial(3)), X, Y),
        "notes": ("Ångström", 3, [None, True, 0.25]),
    }


def test_a_file_of_version_1_opens_whole(x64, tmp_path):
    old, new = jlr.load(FIXTURES / "format_1.npz"), every_object()
    jlr.save(tmp_path / "new", new)
    again = jlr.load(tmp_path / "new")
    assert jax.tree.structure(old) == jax.tree.structure(again) == jax.tree.structure(new)
    for kept, reloaded, fresh in zip(*map(jax.tree.leaves, (old, again, new)), strict=True):
        np.testing.assert_array_equal(reloaded, fresh, strict=True)
        assert kept == fresh if isinstance(fresh, str) else np.allclose(kept, fresh, rtol=1e-5)
    close(jlr.predict(old["fit"], X).mean, np.vander(X, 3, True) @ np.asarray(old["fit"].weights))


def test_a_loaded_posterior_predicts_identically_and_learns_on(dtype, tmp_path):
    x, y = X.astype(dtype), Y.astype(dtype)
    posterior = jlr.condition(jlr.Model(basis.Polynomial(2), beta=20.0), x[:6], y[:6])
    jlr.save(tmp_path / "model.npz", posterior)
    loaded = jlr.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(jlr.predict(loaded, x).variance, jlr.predict(posterior, x).variance, strict=True)
    close(jlr.condition(loaded, x[6:], y[6:]).mean, reference.posterior(np.vander(X, 3, True), Y, np.eye(3), 20)[0])


def test_cutting_a_file_to_32_bits_warns():
    with pytest.warns(jlr.PrecisionWarning, match="jax_enable_x64"):
        jlr.load(FIXTURES / "format_1.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    jlr.save(path, [1])
    with pytest.raises(TypeError, match="Cannot save this set"):
        jlr.save(path, {2})

    def disk_full(file, **_):
        file.write(b"PK")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="No space"):
        jlr.save(path, [2])
    assert (jlr.load(path), list(tmp_path.iterdir())) == ([1], [path])


def metadata(**changes):
    text = json.dumps({"format": "jaxlinreg", "version": 1, "object": {"type": "array", "name": "a"}, **changes})
    return np.frombuffer(text.encode(), np.uint8)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes((FIXTURES / "format_1.npz").read_bytes()[:-300]), "truncated"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not a jaxlinreg file"),
        (lambda path: np.savez(path, weights=X), "no metadata"),
        (lambda path: np.savez(path, metadata=metadata(version=8)), "version 8.*Upgrade"),
        (lambda path: np.savez(path, metadata=metadata()), "lacks 'a'"),
        (lambda path: np.savez(path, metadata=metadata(), a=np.array([{}])), "not of numbers"),
        (lambda path: np.savez_compressed(path, metadata=metadata(), a=X), "compressed"),
    ],
)
def test_other_files_get_a_clear_error(tmp_path, write, message):
    write(path := tmp_path / "file.npz")
    with pytest.raises(ValueError, match=message):
        jlr.load(path)


CAPPED_LOAD = """
import resource, sys, psutil
from jaxlinreg import load
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    load(sys.argv[1])
except ValueError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_a_claim_of_a_huge_array_is_refused_under_a_cap_on_memory(tmp_path):
    np.savez(path := tmp_path / "huge.npz", metadata=metadata())
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**5, 10**5)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a.npy", header.getvalue() + bytes(8))
    result = subprocess.run([sys.executable, "-c", CAPPED_LOAD, path], capture_output=True, text=True, timeout=120)
    assert "claims 80,000,000,000 bytes and holds 8" in result.stdout


def new_in_version_2():
    """What its fixture holds, beside those of `every_object`. The functions in it are all `scaled`."""
    frame, wide = pd.DataFrame({"x": X, "kind": ["a", "b"] * 6}), np.cos(np.outer(X[:3], np.arange(512)))
    parts = basis.Nystrom(X[::4], 0.5), basis.Mixture(1), jlr.design.Terms(X), basis.Function(scaled, {"w": np.ones(1)})
    sketch = basis.Gradient(scaled, {"w": np.ones(1)}, jax.random.key(0), 2)
    return {
        "fit": (jlr.fit(frame, np.column_stack([Y, X]), pool=frame), frame),
        "thin": (jlr.condition(jlr.Model(basis.Identity(), prior_mean=np.ones(512)), wide, Y[:3]), wide + 0.1),
        "bases": (jlr.condition(jlr.Model(basis.Concat(*parts, sketch), alpha=np.arange(1.0, 6)), X, Y), X),
    }


def scaled(params, x):
    return params["w"] * x


@pytest.mark.slow
def test_a_file_of_version_2_opens_whole(x64):
    old = jlr.load(FIXTURES / "format_2.npz", scaled)
    assert jax.tree.structure(old["version 1"]) == jax.tree.structure(jlr.load(FIXTURES / "format_1.npz"))
    for name, (_, x) in new_in_version_2().items():
        belief, mean, variance = old[name]
        close(jlr.predict(belief, x).mean, mean, 1e4)
        close(jlr.predict(belief, x).variance, variance, 1e4)


def test_a_fit_saved_by_the_last_release_predicts_and_picks_as_it_did(tmp_path):
    jlr.save(tmp_path / "again", jlr.load(FIXTURES / "fit_ce93349.npz"))
    for path in (FIXTURES / "fit_ce93349.npz", tmp_path / "again"):
        old = jlr.load(path)
        prediction = jlr.predict(old["belief"], pd.DataFrame(old["table"]))
        close(prediction.mean, old["mean"], 100)
        close(prediction.variance, old["variance"], 100)
        assert jlr.select(old["belief"], old["table"], 5).indices.tolist() == old["picks"].tolist()


def new_in_version_3():
    """What its fixture holds, each with its predictions at these inputs."""
    frame = pd.DataFrame({"x": np.exp(5 * X), "flat": 1.0, "kind": ["a", "b", "c"] * 4})
    space = jlr.Space({"x": jlr.Range(1, 200, log=True), "kind": ["a", "b", "c"]})
    return {
        "fit": (jlr.fit(frame, Y, pool=frame, n_centers=16), frame),
        "space": (jlr.suggest(frame, Y, space, 1, aim="maximize").belief, frame),
        "polynomial": (jlr.fit(frame, Y, model="interactions", additive=["kind"]), frame),
        "terms": (jlr.condition(jlr.Model(jlr.design.Terms(frame)), frame, Y), frame),
    }


def test_a_file_of_version_3_opens_whole():
    old = jlr.load(FIXTURES / "format_3.npz")
    assert set(old) == {"fit", "space", "polynomial", "terms"}
    for belief, table, mean, variance in old.values():
        close(jlr.predict(belief, table).mean, mean, 100)
        close(jlr.predict(belief, table).variance, variance, 100)


def test_a_file_of_version_4_opens_whole():
    """It holds a fit to a table with gaps and one to classes, each with inputs and what it predicted there."""
    old = jlr.load(FIXTURES / "format_4.npz")
    for belief, table, mean, variance in (old["gaps"], old["classes"]):
        close(jlr.predict(belief, table).mean, mean, 1000)
        close(jlr.predict(belief, table).variance, variance, 1000)
    found = jlr.classify(*old["classes"][:2])
    assert found.label[[3, 10]].tolist() == ["up", "down"]
    close(found.probabilities, old["probabilities"], 1000)


def test_an_array_comes_back_the_same_or_is_refused(tmp_path):
    jlr.save(tmp_path / "file", np.array([1.5, 2.5], ">f4"))
    assert jlr.load(tmp_path / "file").tolist() == [1.5, 2.5]
    with pytest.raises(TypeError, match="masked entries"):
        jlr.save(tmp_path / "file", np.ma.array([1.0, 2.0], mask=[False, True]))
    if np.finfo(np.longdouble).bits > 64:
        with pytest.raises(TypeError, match="Convert it to float64"):
            jlr.save(tmp_path / "file", np.ones(2, np.longdouble))


def test_two_functions_are_not_served_by_one_and_long_integers_stay_whole(tmp_path):
    both = basis.Concat(basis.Function(jax.numpy.sin), basis.Function(jax.numpy.cos))
    jlr.save(tmp_path / "two", {"model": jlr.Model(both), "id": np.array([5_000_000_001])})
    with pytest.raises(ValueError, match="2 different functions"):
        jlr.load(tmp_path / "two", jax.numpy.sin)
    loaded = jlr.load(tmp_path / "two", [jax.numpy.sin, jax.numpy.cos])
    assert loaded["id"].tolist() == [5_000_000_001]
    close(loaded["model"].basis(X), np.column_stack([np.sin(X), np.cos(X)]))
    with pytest.raises(ValueError, match="would wrap around in int32"):
        basis.Function(scaled, {"w": np.array([5_000_000_001])})


def new_in_version_5():
    """What its fixture holds, each with its predictions at these inputs."""
    frame = pd.DataFrame({"x": np.where(X < 0.1, np.nan, X), "kind": ["a", "b", "c"] * 4})
    kernel = 1.0 + kernels.Matern(0.5, nu=1.5) * kernels.Periodic(0.7, 1.0) + 0.5 * kernels.Tanimoto()
    process = jlr.condition(jlr.Model(kernels.Composed(kernel, basis.Polynomial(1)), beta=50.0), X, Y)
    return {
        "kernels": (process, X),
        "weights": (jlr.condition(jlr.Model(kernels.Matern(0.1), beta=50.0), X, Y).to_weights().model, X),
        "gaps": (jlr.fit(frame, Y, missing="fill"), frame),
        "float64": (jlr.fit(1.7e9 + X, Y), 1.7e9 + X),
        "more labels than centres": (jlr.fit(X, Y, n_centers=8), X),
        "tags": (jlr.fit(X, {"up": Y > 0, "late": X > 0.5}, classes=True), X),
        "earlier": (jlr.suggest(X, Y, X, 1, aim="maximize", earlier=[(X, 2 * Y)]).belief, X),
    }


def test_a_file_of_version_5_opens_whole():
    old = jlr.load(FIXTURES / "format_5.npz")
    assert len(old) == 7
    for name, (belief, table, mean, variance) in old.items():
        found = jlr.predict(belief, table)
        assert (np.abs(found.mean - mean) < 0.01 * np.sqrt(variance)).all(), name
        np.testing.assert_allclose(found.variance, variance, 0.01, err_msg=name)
    assert jlr.classify(*old["tags"][:2]).label[[3, 10]].tolist() == [[True, False], [False, True]]


def test_a_file_of_version_6_opens_whole():
    """It holds a Space's belief with a conditional parameter, and what it predicted for runs that all lack that."""
    belief, runs, mean, variance = jlr.load(FIXTURES / "format_6.npz")
    prediction = jlr.predict(belief, runs)
    assert (np.abs(prediction.mean - mean) < 0.01 * np.sqrt(variance)).all()
    np.testing.assert_allclose(prediction.variance, variance, 0.01)


def test_a_file_of_version_7_opens_whole():
    """It holds a process with a capacity, the newer kernels on named columns, a fixed shape and a mean function.

    Beside that is a fit of the line y = x, for labels that cannot be negative.
    """
    belief, table, mean, variance, line = jlr.load(FIXTURES / "format_7.npz", lambda x: 3 * x[:, 0])
    np.testing.assert_allclose(jlr.predict_mean(line, [-5.0, 3.0, 20.0]), [0, 3, 20], 0.02)
    prediction = jlr.predict(belief, table)
    np.testing.assert_allclose([prediction.mean, prediction.variance], [mean, variance], 1e-3)
    assert belief.model.fixed == ("shape",)
    with pytest.raises(ValueError, match="capacity of 10"):
        jlr.condition(belief, table, mean)


@pytest.mark.long
def test_a_saved_process_holds_its_rows_and_not_its_factor(tmp_path, rng):
    x = rng.random((1400, 6), np.float32)
    belief = jlr.fit(x, np.sin(3 * x).sum(1) + 0.1 * rng.normal(size=1400))
    jlr.save(tmp_path / "fit", belief)
    assert (tmp_path / "fit").stat().st_size < 400_000
    loaded, expected = (jax.tree.leaves(jlr.predict(own, x[:9])) for own in (jlr.load(tmp_path / "fit"), belief))
    np.testing.assert_allclose(loaded, expected, 1e-4)
