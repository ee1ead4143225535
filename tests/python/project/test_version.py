"""The package and the C++ headers have one version."""

import re
import tomllib

from places import ROOT


def test_the_headers_have_the_packages_version():
    header = (ROOT / "include/overspill/version.h").read_text()
    numbers = re.findall(r"#define OVERSPILL_VERSION_\w+ (\d+)", header)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert ".".join(numbers) == project["version"]
