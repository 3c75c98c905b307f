import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import jaxlinreg as jlr
from jaxlinreg._cli.arguments import make_parser

from .reference import ROOT, shared

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.stem)
def test_each_page_runs_and_its_own_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    exec(compile(code_of(page), page, "exec"), {})


def test_links_lead_somewhere_and_documented_commands_parse():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            assert (target := page.parent / file if file else page).exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    lines = [line for page in PAGES for line in code_of(page, "sh").splitlines() if line.startswith("jaxlinreg ")]
    assert len({make_parser().parse_args(shlex.split(line)[1:]).command for line in lines}) == 5


def test_docstring_examples():
    names = [
        module.name for module in pkgutil.walk_packages(jlr.__path__, "jaxlinreg.") if "__main__" not in module.name
    ]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"jlr": jlr}) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_a_wheel_and_a_git_url_run_the_readme_from_another_folder(tmp_path):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "jaxlinreg", source / "jaxlinreg", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for line in ("init", "add .", "-c user.name=test -c user.email=test@invalid -c commit.gpgsign=false commit -m all"):
        output_of("git", *line.split(), cwd=source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    output_of(*pip, "wheel", *offline, "-w", tmp_path, source)
    for name, origin in (("wheel", next(tmp_path.glob("*.whl"))), ("git", f"git+{source.as_uri()}")):
        output_of(*pip, "install", *offline, "--target", tmp_path / name, origin)
        script = code_of(PAGES[0]) + "\nprint(jlr.__file__, len(set(batch.indices.tolist())))"
        assert output_of(sys.executable, "-c", script, cwd=tmp_path / name).endswith(
            f"{name}/jaxlinreg/__init__.py 1000\n"
        )
        assert (tmp_path / name / "jaxlinreg" / "py.typed").exists()
        assert (tmp_path / name / "bin" / "jaxlinreg").exists()


@pytest.mark.parametrize("table", [None, "power_plant"])
def test_the_main_example_lowers_the_largest_variance_more_than_random_rows(table):
    arguments = [shared(f"data/{table}.csv")] if table else ["--rows", "5000"]
    output = output_of(sys.executable, ROOT / "examples" / "select_batch.py", *arguments)
    before, picked, at_random = (float(line.split()[-3]) for line in output.splitlines()[-3:])
    assert picked < at_random < before


def test_the_figures_are_drawn(tmp_path):
    output_of(sys.executable, ROOT / "examples" / "figures.py", tmp_path)
    assert [path.stat().st_size > 10_000 for path in tmp_path.glob("*.png")] == [True] * 5


def test_training_the_last_layer_raises_the_evidence_and_lowers_the_error():
    output = output_of(sys.executable, ROOT / "examples" / "last_layer.py")
    evidence, error, new_evidence, new_error = map(float, re.findall(r"-?\d+\.\d+", output))
    assert new_evidence > evidence + 10 and new_error < error
