"""What forking.py imports once for all its forks."""

import gc
import importlib
import pkgutil

_LIBRARIES = ["aiohttp.web", "jinja2", "jsonschema", "numpy", "pytest"]
_PACKAGES = ["checks.gates", "commands", "crash", "engines.http", "forecast", "session", "stages"]

for name in _LIBRARIES:
    importlib.import_module(name)
for name in _PACKAGES:
    package = importlib.import_module(f"pytest_batchgpu.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
gc.freeze()  # pytest ends with several full collections, which can then skip all this.
