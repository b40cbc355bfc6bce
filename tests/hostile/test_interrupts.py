"""Ctrl-C gives `KeyboardInterrupt`, wherever in a call on the CPU it lands."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")

# The timer's signal gets the handler of SIGINT, and so needs no thread or process to send it.
SCRIPT = """
import random, signal, torch, convolt
from numba.core import codegen

torch.set_num_threads(2)
x, w = torch.rand(2, 4, 192, 192), torch.rand(4, 1, 5, 5)
calls = [
    lambda: convolt.gaussian_blur(x, sigma=3.0, layout="NCHW"),
    lambda: convolt.conv(x, w, groups=4),
    lambda: convolt.max_pool(x, 3, 1),
]
signal.signal(signal.SIGALRM, signal.default_int_handler)

# LLVM calls this hook from C when it compiles a kernel, or loads one from the disk.
hook, hooked = codegen.CPUCodeLibrary._object_getbuffer_hook, []
def interrupting(module):
    if not hooked:
        hooked.append(module)
        signal.setitimer(signal.ITIMER_REAL, 1e-6)
        sum(range(100_000))
    return hook(module)
from convolt.device.cpu.compiler import cpu_target
engine = cpu_target.target_context.codegen()._engine
engine.set_object_cache(codegen.CPUCodeLibrary._object_compiled_hook, interrupting)
try:
    calls[0]()
    raise SystemExit("lost while compiling")
except KeyboardInterrupt:
    pass

with convolt.options(vendor=False):
    for call in calls:
        expected = call()
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    assert torch.equal(call(), expected)
                for _ in range(100):
                    assert torch.equal(call(), expected)
                raise SystemExit("lost while running")
            except KeyboardInterrupt:
                pass
"""


@pytest.mark.parametrize("limit", [{}, {"OMP_THREAD_LIMIT": "1"}], ids=["team", "team of one"])
def test_an_interrupt_is_never_lost(limit):
    environment = os.environ | limit | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, timeout=300)
