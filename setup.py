"""The package is described in pyproject.toml. This puts the bundles, which lie beside it, into the wheel."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBundles(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_tree("bundles", str(Path(self.build_lib, "fas_monai", "bundles")))


setup(cmdclass={"build_py": BuildWithBundles})
