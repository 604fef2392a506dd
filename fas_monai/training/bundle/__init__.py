"""How a config starts, and the one source from which the shipped bundles are generated."""

from fas_monai.training.bundle.recipe import Recipe
from fas_monai.training.bundle.startup import bundle_root, description, read_settings, run, running_config, start
from fas_monai.training.manifest_kind import oct_kind

__all__ = ["Recipe", "bundle_root", "description", "oct_kind", "read_settings", "run", "running_config", "start"]
