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
}

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
chosen = parser.parse_args().sections or SECTIONS
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no section is named {unknown.pop()}")
print(machine())
for name in chosen:
    getattr(importlib.import_module(f"bench.{SECTIONS[name]}"), name)()
