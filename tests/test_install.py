"""Installing leaves a vendor's packages as they are."""

import json
import shutil
import sys
import venv
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SMALL, command

# No pandas, matplotlib or ml_dtypes, whose newest releases want a newer NumPy.
OLD_STACK = ["numpy==1.26.4", "jinja2==3.0.3", "pillow==9.5.0", "rich==13.0.0", "packaging==23.2", "pyparsing==3.0.9"]
TORCH_NEEDS = ["filelock", "fsspec", "networkx", "sympy", "typing-extensions"]
VISIBLE = """
import json
from importlib.metadata import distribution, distributions
first = [distribution(each.name) for each in distributions()]
print(json.dumps({each.name: f"{each.version} in {each.locate_file('')}" for each in first}))
"""
needs_numpy_1 = pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 has no build for this Python")


class Vendor:
    """An environment that holds the real torch, and a fresh clone beside it."""

    def __init__(self, folder):
        self.folder, self.clone, self.python = folder, folder / "clone", folder / "vendor/bin/python"
        venv.create(folder / "vendor", with_pip=True, symlinks=True)
        self.site = next(folder.glob("vendor/lib/*/site-packages"))
        for name in ("torch", "torchgen"):
            (self.site / name).symlink_to(Path(torch.__file__).parent.with_name(name))
        for name in ("arms", "collective_truth", "scripts"):
            shutil.copytree(ROOT / name, self.clone / name)
        for name in ("README.md", "pyproject.toml"):
            shutil.copy(ROOT / name, self.clone)

    def run(self, program, *words, **env):
        env = {"PYTHON": str(self.python), "PYTHONPATH": "", **env}
        return command(*words, prefix=[program], cwd=self.clone, env=env, timeout=900)

    def add(self, *words):
        ran = self.run(self.python, "-m", "pip", "install", *words)
        assert ran.code == 0, ran.err

    def declare(self, name, version):
        """As a Linux distribution's package manager does."""
        (self.site / f"{name}-{version}.egg-info").write_text(f"Name: {name}\nVersion: {version}\n")

    def relabel(self, old_name, name, version):
        """Make an installed package a vendor's own build, which no index has."""
        shutil.rmtree(next(self.site.glob(f"{old_name}-*.dist-info")))
        self.declare(name, version)

    def packages(self, python):
        return json.loads(self.run(python, "-c", VISIBLE).out)


@pytest.fixture
def vendor(tmp_path):
    return Vendor(tmp_path)


@pytest.fixture
def old_stack(vendor):
    vendor.add(*OLD_STACK, *TORCH_NEEDS)
    vendor.relabel("numpy", "numpy", "1.26.4+vendor.1")
    vendor.declare("distro_info", "1.1build1")
    source = vendor.folder / "cycler"  # matplotlib needs it
    (source / "cycler").mkdir(parents=True)
    vendor.add("--target", vendor.folder / "fetched", "cycler==0.11.0")
    shutil.copy(vendor.folder / "fetched/cycler.py", source / "cycler/__init__.py")
    (source / "pyproject.toml").write_text('[project]\nname = "cycler"\nversion = "0.11.1.dev0+g1234"\n')
    vendor.add("--editable", source)
    return vendor


def test_a_package_that_is_too_old_stops_the_quickstart_by_name(vendor):
    for name, version in [("typer", "0.9.4"), ("numpy", "1.22.4+vendor"), ("pandas", "1.5.0a0+vendor")]:
        vendor.declare(name, version)
    before = vendor.packages(vendor.python)
    ran = vendor.run("scripts/quickstart", PIP_NO_INDEX="1")
    assert ran.code == 2
    assert [line.split()[:2] for line in ran.err.splitlines() if "too old" in line] == [
        ["numpy", "1.22.4+vendor"],
        ["typer", "0.9.4"],
    ]
    assert vendor.packages(vendor.clone / ".venv/bin/python") == before


@pytest.mark.long
@needs_numpy_1
def test_the_quickstart_runs_on_an_old_stack_and_hides_none_of_it(old_stack):
    before = old_stack.packages(old_stack.python)
    ran = old_stack.run("scripts/quickstart", *SMALL, "--repeats=1", "--format=html")
    assert ran.code == 0, ran.err
    assert old_stack.packages(old_stack.python) == before
    assert before.items() < old_stack.packages(old_stack.clone / ".venv/bin/python").items()


@pytest.mark.long
@needs_numpy_1
def test_installing_in_place_changes_nothing_but_what_the_user_chooses_to_upgrade(old_stack):
    old_stack.add("--no-deps", "typer==0.9.4")
    before = old_stack.packages(old_stack.python)
    refused = old_stack.run(old_stack.python, "scripts/install.py")
    assert (refused.code, old_stack.packages(old_stack.python)) == (2, before)

    assert old_stack.run("sh", "-c", refused.err.splitlines()[-1]).code == 0
    ran = old_stack.run(old_stack.python, "scripts/install.py")
    assert ran.code == 0, ran.err
    after = old_stack.packages(old_stack.python)
    assert [name for name in before if after[name] != before[name]] == ["typer"]
    ran = old_stack.run(old_stack.python.with_name("collective-truth"), "run", *SMALL, "--repeats=1", "--format=html")
    assert ran.code == 0, ran.err


@pytest.mark.long
@needs_numpy_1
def test_a_build_under_another_name_is_not_written_over(vendor):
    vendor.add(*OLD_STACK, "matplotlib==3.7.5")
    vendor.relabel("Pillow", "Pillow_SIMD", "9.5.0.post1")
    ran = vendor.run(vendor.python, "scripts/install.py")
    assert ran.code == 0, ran.err
    assert vendor.run(vendor.python, "-c", "import PIL; print(PIL.__version__)").out == "9.5.0\n"
