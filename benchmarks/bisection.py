"""The plain way to repair model.onnx, for search.py: bisection with builds of the whole model.

It has fusionsplit's warm worker and remembered verdicts, and differs only in using no windows.
"""

import sys
from pathlib import Path

from fusionsplit import Settings
from fusionsplit.barrier import NONE
from fusionsplit.graph.model import load
from fusionsplit.lab.bench import open_bench
from fusionsplit.lab.engines import EngineLab
from fusionsplit.search.bisect import needed
from fusionsplit.search.parallel import least
from fusionsplit.shapes.syntax import read_profiles

options = {"settings": Settings(tf32=False), "build_only": True, "jobs": 1}
with open_bench(load("model.onnx"), read_profiles(Path("profiles.json")), options) as bench:
    lab = EngineLab(bench)
    if lab.confirm(NONE).passed:
        sys.exit("The model does not fail.")
    outputs, placed = frozenset(lab.barriers(lab.whole, "output")), NONE
    # What no extra output cures gets a split, just before the shortest prefix that fails.
    while not lab.probe(lab.whole, placed | outputs).passed:
        stop = least(
            lambda size, known=placed | outputs: lab.probe(range(size), known).failed, 0, len(lab.whole)
        )
        cut = lab.barriers(range(stop), "split")[-1]
        if cut in placed:
            sys.exit("No split helps.")
        placed |= {cut}
    if not lab.probe(lab.whole, placed).passed:
        placed |= needed(lambda more: lab.probe(lab.whole, placed | more), lab.barriers(lab.whole, "output"))
    sys.exit(0 if lab.confirm(placed).passed else "The confirmation failed.")
