"""cuDNN's routines over time: stored winners that no longer compete, and plans that are no longer needed."""

import json

from helpers import SUPPORT
from installed_command import THREE_CHECKS

PROBLEM = "batch=2,channels=3,h=6,w=7,filters=4,r=3,s=3"


def test_an_earlier_sources_winograd_routine_is_stale_and_not_corrupt(emulated):
    tune = ("tune", "conv2d", "--evals", 1, "--math", "fp32", "--problem", PROBLEM)
    emulated(*tune, FAKE_LIBRARY_NS=100)
    (path,) = emulated.tune_files()
    file = json.loads(path.read_text())
    file["key"]["artifact"] = "0" * 32
    file["entries"][0]["choice"]["config"] = {"ALGORITHM": "winograd"}
    path.write_text(json.dumps(file))
    assert emulated("verify", *THREE_CHECKS).codes == ["tune-file-stale"]
    shown = emulated("show")
    assert (shown.codes, len(shown.report["files"])) == ([], 1)


MANY_SIZES = """
import ctypes, json, sys
sys.path.insert(0, {support!r})
from gpucheck.cuda import driver
from gpucheck.cuda.cudnn_graph import Engine
from gpucheck.spec.convolution import Convolution

driver.enter(0)
alive = []
for width in range(1, 301):
    Engine(Convolution(1, 3, (6, width), 4, (1, 1)), "fp32", 1).open(0)
    alive.append(ctypes.c_long.in_dll(ctypes.CDLL("libcudnn.so.9"), "fake_descriptors_alive").value)
print(json.dumps(alive))
"""


def test_ever_new_sizes_do_not_pile_up_plans_or_descriptors(emulated):
    alive = json.loads(emulated.python(MANY_SIZES.format(support=str(SUPPORT))).out)
    assert 0 < alive[0] < alive[150] == alive[-1]
