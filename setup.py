"""Packaging, from the facts in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(delimiters=["="])
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
rows = {key: value.strip().splitlines() for key, value in settings.items()}

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["lineae*"]),
    package_data={"lineae": settings["package_data"].split()},
    install_requires=rows["requirements"],
    extras_require={key.removesuffix("_requirements"): rows[key] for key in rows if key.endswith("_requirements")},
    entry_points={"console_scripts": rows["console_scripts"]},
)
