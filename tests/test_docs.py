import ast
import contextlib
import doctest
import html
import importlib
import inspect
import json
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from examples import select_batch
from jaxlinreg._cli.arguments import make_parser

from .reference import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [module.name for module in pkgutil.iter_modules(jlr.__path__) if not module.name.startswith("_")]
RELEASED_MANUAL = (ROOT / "tests" / "fixtures" / "released_docs.md").read_text("utf-8")
RELEASED = dict(re.findall(r"## ([^\n]*)\n\n```python\n(.*?)```", RELEASED_MANUAL, re.DOTALL))

# What some expressions gave after each of those pages, under that release. A recipe's results may improve, so its
# expressions are claims about them.
RELEASED_VALUES = json.loads((ROOT / "tests" / "fixtures" / "released_values.json").read_text("utf-8"))


def code_of(page, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def output_of(*command, **options):
    """Run it as a reader would: in a new process, with one device and XLA's default flags."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, **options)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


@pytest.fixture
def script(request, capsys, monkeypatch, tmp_path):
    """Run a file and return its output. It shares this process's compiled programs, except with --as-user."""
    monkeypatch.chdir(tmp_path)
    settings = contextlib.ExitStack()

    def update(name, value):
        """Precision lasts until the file ends. The cache on disk, which one page turns on, stays off."""
        if name == "jax_enable_x64":
            settings.enter_context(jax.enable_x64(value))

    def run(path, *arguments):
        if request.config.getoption("--as-user"):
            return output_of(sys.executable, path, *arguments)
        monkeypatch.setattr(sys, "argv", list(map(str, (path, *arguments))))
        monkeypatch.setattr(jax.config, "update", update)
        monkeypatch.syspath_prepend(path.parent)
        with settings, warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
            runpy.run_path(str(path), run_name="__main__")
        assert not [each.message for each in warned if issubclass(each.category, UserWarning)]
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.stem)
@pytest.mark.slow
def test_each_page_runs_and_its_own_assertions_hold(page, tmp_path, script):
    assert "assert" in code_of(page)
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    script(tmp_path / "page.py")


def test_every_released_page_has_values():
    assert len(RELEASED) == 12 and set(RELEASED) == set(RELEASED_VALUES)


@pytest.mark.parametrize("page", RELEASED)
@pytest.mark.slow
def test_the_released_manual_still_computes_what_it_did(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", lambda *setting: None)  # one page ends by turning the cache on
    exec(compile(RELEASED[page], page, "exec"), names := {})
    for expression, value in RELEASED_VALUES[page].items():
        np.testing.assert_allclose(np.asarray(eval(expression, names), float), value, 2e-3, 1e-6, err_msg=expression)


def test_links_lead_somewhere_and_documented_commands_parse():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            assert (target := page.parent / file if file else page).exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    lines = [line for page in PAGES for line in code_of(page, "sh").splitlines() if line.startswith("jaxlinreg ")]
    assert len({make_parser().parse_args(shlex.split(line)[1:]).command for line in lines}) == 5


def test_the_reference_asks_for_every_public_name_and_module():
    asked = [name for page in PAGES for name in re.findall(r"^::: jaxlinreg\.(.*)", page.read_text("utf-8"), re.M)]
    assert sorted(asked) == sorted({*jlr.__all__, *MODULES})


def test_the_gallery_links_to_every_example_and_says_how_to_run_it():
    gallery = ROOT / "docs" / "gallery.md"
    for path in (ROOT / "examples").glob("*.py"):
        assert f"](../examples/{path.name})" in gallery.read_text("utf-8")
        assert f"python examples/{path.name}" in code_of(gallery, "sh")


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def letters_of(text):
    """Leave out the white space, and the marks that Markdown turns into code, emphasis and lists."""
    text = re.sub(r"(?<!\w)\*(\w[\w -]*)\*", r"\1", text)
    return re.sub(r"(?m)[\s`]|^(-|\d\.) ", "", text)


@pytest.mark.long
def test_the_site_shows_every_public_name_with_its_arguments_and_its_whole_docstring(tmp_path):
    pytest.importorskip("mkdocs", reason="it needs the docs extra")
    output_of(sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    reference = "".join(path.read_text("utf-8") for path in (tmp_path / "reference").glob("*.html"))
    entries = dict(re.findall(r'(?s)<h\d id="(jaxlinreg\.[\w.]+)"(.*?)(?=<h\d|</article>)', reference))
    for module in (jlr, *(getattr(jlr, name) for name in MODULES)):
        for name in set(module.__all__) - set(MODULES):
            value, entry = getattr(module, name), entries[f"{module.__name__}.{name}"]
            shown = letters_of(text_of(entry))
            docstring = inspect.cleandoc(value.__doc__)
            for line in re.sub(r"(?m)^(Args|Attributes|Returns|Raises):$|^    \w+: ", "", docstring).splitlines():
                assert letters_of(line) in shown, name
            if inspect.isfunction(value) or "\nArgs:\n" in docstring:
                signature = text_of(re.search(r'(?s)<div class="doc-signature.*?</div>', entry)[0])
                arguments = ast.parse(f"def {signature.strip()}: pass").body[0].args
                names = {node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)}
                assert names == set(inspect.signature(value).parameters), name

    # What lies outside docs/ is on the site too, and nothing is loaded from the network.
    assert code_of(ROOT / "README.md").splitlines()[-1] in text_of((tmp_path / "index.html").read_text("utf-8"))
    for page in tmp_path.rglob("*.html"):
        markup = page.read_text("utf-8")
        assert not re.search(r'<(script|link|img)[^>]*(src|href)="(https?:)?//', markup), page
    assert 'href="examples/select_batch.py.html"' in (tmp_path / "gallery.html").read_text("utf-8")
    source = text_of((tmp_path / "examples" / "select_batch.py.html").read_text("utf-8"))
    assert (ROOT / "examples" / "select_batch.py").read_text("utf-8") in source


@pytest.mark.long
def test_docstring_examples():
    names = [
        module.name for module in pkgutil.walk_packages(jlr.__path__, "jaxlinreg.") if "__main__" not in module.name
    ]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"jlr": jlr}) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_a_new_environment_runs_the_readme_and_the_command_from_another_folder(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path.parent / "compiled"))  # shared by both origins
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "jaxlinreg", source / "jaxlinreg", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for line in ("init", "add .", "-c user.name=test -c user.email=test@invalid -c commit.gpgsign=false commit -m all"):
        output_of("git", *line.split(), cwd=source)
    offline, package = ["--no-deps", "--no-index", "--no-build-isolation"], f"git+{source.as_uri()}"
    if origin == "wheel":
        output_of(*pip, "wheel", *offline, "-w", tmp_path, source)
        package = next(tmp_path.glob("*.whl"))

    # The environment borrows this one's other packages, so that nothing is downloaded.
    venv.create(tmp_path / "new")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "new", "platbase": tmp_path / "new"})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output_of(scripts / "python", "-m", "pip", "install", "--ignore-installed", *offline, package, cwd=tmp_path)
    assert (packages / "jaxlinreg" / "py.typed").exists()

    script = code_of(PAGES[0]) + "\nprint(jlr.__file__)"
    assert Path(output_of(scripts / "python", "-c", script, cwd=tmp_path).splitlines()[-1]).is_relative_to(packages)
    (tmp_path / "runs.csv").write_text("heat,yield\n0,1\n2,5\n4,8\n6,8.2\n8,5\n10,1\n")
    line = "select --labelled runs.csv --factor heat=0:10 --maximize yield -k 1"
    assert 4 < float(output_of(scripts / "jaxlinreg", *line.split(), cwd=tmp_path).split()[1].split(",")[0]) < 6


@pytest.mark.long
def test_the_main_example_beats_random_rows_over_several_rounds_of_a_compressed_table(script, tmp_path):
    x, y, _ = select_batch.generated(3000, np.random.default_rng(0))
    np.savetxt(tmp_path / "table.csv.gz", np.column_stack([x, y]), delimiter=",", header="a,b,c,d,e,f,y", comments="")
    output = script(ROOT / "examples" / "select_batch.py", tmp_path / "table.csv.gz", "--rounds", "2")
    to_win, to_learn = ([float(cell) for cell in line[36:].split()[:2]] for line in output.splitlines()[-2:])
    assert to_learn[0] < to_learn[1] and to_win[0] > 3 * to_win[1]


@pytest.mark.long
def test_picked_digits_teach_both_classifiers_more_than_random_ones(script):
    output = script(ROOT / "examples" / "classify_digits.py")
    picked, at_random = np.array(re.findall(r"([\d.]+)%", output), float).reshape(2, 2)
    assert (picked > at_random).all()


@pytest.mark.long
def test_suggested_hyperparameters_beat_random_ones(script):
    output = script(ROOT / "examples" / "tune_sklearn.py")
    proposed, unguided = (list(map(float, pair)) for pair in re.findall(r"best ([\d.]+), median ([\d.]+)", output))
    # Both find a setting near the least error that there is, so the medians tell them apart.
    assert proposed[0] < 1.01 * unguided[0] and proposed[1] < 0.9 * unguided[1]


@pytest.mark.parametrize("name", ["evolve_protein", "screen_molecules"])
@pytest.mark.long
def test_picked_proteins_and_molecules_beat_random_ones(name, script):
    output = script(ROOT / "examples" / f"{name}.py")
    picked, at_random = map(float, re.search(r"picked ([\d.]+), random ([\d.]+)", output).groups())
    assert picked > 1.2 * at_random


@pytest.mark.long
def test_deep_active_learning_fits_its_table(script):
    errors = re.findall(r"\d+\.\d+", script(ROOT / "examples" / "deep_active_learning.py"))
    assert [float(error) < 0.5 for error in errors] == [True, True]


@pytest.mark.long
def test_the_figures_are_drawn(tmp_path, script):
    script(ROOT / "examples" / "figures.py", tmp_path)
    assert [path.stat().st_size > 10_000 for path in tmp_path.glob("*.png")] == [True] * 5


@pytest.mark.long
def test_training_the_last_layer_raises_the_evidence_and_lowers_the_error(script):
    output = script(ROOT / "examples" / "last_layer.py")
    evidence, error, new_evidence, new_error = map(float, re.findall(r"-?\d+\.\d+", output))
    assert new_evidence > evidence + 10 and new_error < error


@pytest.mark.long
def test_a_guarded_deep_kernel_keeps_the_coverage_that_an_unguarded_one_loses(script):
    output = script(ROOT / "examples" / "deep_kernel.py")
    _, unguarded, guarded = np.array(re.findall(r"\d\.\d+", output), float).reshape(3, 2)
    assert guarded[0] < unguarded[0] and unguarded[1] < 0.85 < guarded[1]
