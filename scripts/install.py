#!/usr/bin/env python3
"""Installs collective-truth in the Python that runs this, and leaves every installed package as it is.

Plain `pip install .` takes the newest release of whatever is missing, and upgrades NumPy to suit it.
"""

import argparse
import ast
import re
import shlex
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
MODULES = {"markdown-it-py": "markdown_it", "ml-dtypes": "ml_dtypes", "pillow": "PIL", "pyyaml": "yaml"}


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def release(version: str) -> list[int]:
    """The first three numbers, so that a vendor's 1.26.4+build7 or 2.2.0a0 counts as that release."""
    numbers = re.split(r"[^\d.]", version)[0].split(".")
    return [*(int(number) for number in numbers if number), 0, 0, 0][:3]


def floors(key: str) -> dict[str, str]:
    """A list of `name` or `name>=floor` in pyproject.toml. Python 3.10 has no TOML reader."""
    listed = re.findall(rf"(?ms)^{key} = (\[.*?^\])", (ROOT / "pyproject.toml").read_text())[0]
    return {canonical(name): floor for name, _, floor in (line.partition(">=") for line in ast.literal_eval(listed))}


def installed_versions() -> dict[str, str]:
    """As pip sees them. Its other formats fail on a version that breaks PEP 440, as some of Ubuntu's do."""
    table = subprocess.run([*PIP, "list", "--format=columns"], stdout=subprocess.PIPE, text=True, check=True).stdout
    return {canonical(name): version for name, version, *_ in map(str.split, table.splitlines()[2:])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--editable", action="store_true", help="run from this clone")
    parser.add_argument("--dev", action="store_true", help="add the test and lint tools")
    options = parser.parse_args()
    if not find_spec("pip"):
        parser.error(f"this Python has no pip. Add it with: {sys.executable} -m ensurepip")

    needed = floors("dependencies") | (floors("dev") if options.dev else {})
    requirements = {name: f"{name}>={floor}" if floor else name for name, floor in needed.items()}
    installed = installed_versions()
    # Such as PIL from Pillow-SIMD: pip does not know that it is there, and would write over it.
    unlisted = [name for name in needed if name not in installed and find_spec(MODULES.get(name, name))]
    missing = [name for name in needed if name not in installed and name not in unlisted]
    too_old = [name for name in needed if name in installed and release(installed[name]) < release(needed[name])]

    # === compares text, so it holds any version, however it is spelt. No release is below 0.
    pins = [f"{name}==={version}" for name, version in installed.items() if name not in too_old]
    pins += [f"{name}<0" for name in unlisted]
    with tempfile.NamedTemporaryFile("w", prefix="installed-", suffix=".txt", delete=False) as constraints:
        constraints.write("\n".join(pins) + "\n")
    add = [*PIP, "install", "--prefer-binary", "--constraint", constraints.name]

    if too_old:
        for name in too_old:
            print(f"{name} {installed[name]} is too old: collective-truth needs {requirements[name]}.", file=sys.stderr)
        upgrade = shlex.join([*add, *(requirements[name] for name in too_old)])
        print(f"To upgrade only that, and only in {sys.prefix}, run this and try again:\n  {upgrade}", file=sys.stderr)
        return 2

    # pip is asked only for what is missing, so a vendor's packages need not agree with each other's metadata.
    adding = [*add, *(requirements[name] for name in missing)]
    if missing and subprocess.run([*adding, "--quiet"]).returncode:
        print(
            f"Could not add {', '.join(missing)} beside the installed packages, which are unchanged. If one of those "
            f"is in the way, this names it; upgrade it and try again:\n  {shlex.join(adding)}",
            file=sys.stderr,
        )
        return 2
    Path(constraints.name).unlink()

    project = ["--editable", str(ROOT)] if options.editable else [str(ROOT)]
    return 2 if subprocess.run([*PIP, "install", "--quiet", "--no-deps", *project]).returncode else 0


if __name__ == "__main__":
    sys.exit(main())
