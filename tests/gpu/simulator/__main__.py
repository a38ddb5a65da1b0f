"""`python -m simulator SCRIPT [ARGUMENT...]` runs a program on simulated GPUs, and fails if it leaves a fault."""

import os
import runpy
import sys

import simulator

simulator.install()
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
simulator.check()
