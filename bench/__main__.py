"""`python -m bench [SECTION ...]`"""

import argparse
import importlib

from bench.report import machine

SECTIONS = {
    "forward": "rotation",
    "in_place": "rotation",
    "training": "rotation",
    "schemes": "schemes",
    "tables": "positions",
    "layouts": "positions",
    "memory": "resources",
    "startup": "resources",
    "patching": "patching",
    "alibi": "alibi",
    "mlx": "mlx",
    "gpu": "gpu",
    "gpu_attention": "gpu_attention",
}
SLOW_SECTIONS = {
    "alibi_million": "alibi",
    "extension": "extension",
    "perception": "perception",
    "documents": "documents",
    "documents_speed": "documents",
    "lines": "lines",
    "lines_positions": "lines_positions",
}
MODULES = SECTIONS | SLOW_SECTIONS

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument(
    "sections",
    nargs="*",
    metavar="SECTION",
    help=f"any of {', '.join(MODULES)}; by default, all but {', '.join(SLOW_SECTIONS)}",
)
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(MODULES):
    parser.error(f"no section is named {unknown.pop()}")
print(machine())
for name in chosen:
    getattr(importlib.import_module(f"bench.{MODULES[name]}"), name)()
