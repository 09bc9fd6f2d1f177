"""Runs in the guest: a slice of CPython's own suite, one line for each test's outcome.

It leaves out the tests that race against a clock, which an emulator on a busy host would lose.
"""

import sys
import types
import unittest

import test.support

SLICE = {
    "test_ctypes": [""],
    "test_signal": ["GenericTests", "PosixTests", "WakeupFDTests", "RaiseSignalTest"],
    "test_thread": ["ThreadRunningTests", "BarrierTest", "TestForkInThread"],
    "test_threading": [
        "ThreadTests.test_various_ops",
        "ThreadTests.test_various_ops_small_stack",
        "ThreadTests.test_PyThreadState_SetAsyncExc",
        "ThreadTests.test_finalize_running_thread",
        "ThreadTests.test_main_thread_after_fork_from_nonmain_thread",
        "ExceptHookTests",
        "InterruptMainTests",
    ],
    "test_subprocess": [
        "ContextManagerTests",
        "POSIXProcessTestCase.test_preexec",
        "POSIXProcessTestCase.test_run_abort",
        "POSIXProcessTestCase.test_start_new_session",
        "POSIXProcessTestCase.test_shell_string",
        "POSIXProcessTestCase.test_terminate",
        "ProcessTestCase.test_communicate",
        "ProcessTestCase.test_communicate_pipe_buf",
    ],
}


class Outcomes(unittest.TextTestResult):
    def addSuccess(self, test):
        print("passed", test.id())

    def addSkip(self, test, reason):
        print("skipped", test.id())


for name in ("test.test_ctypes.test_find", "ctypes.test.test_find"):  # The second in Python 3.11.
    sys.modules[name] = types.ModuleType("empty")  # It needs a C compiler.
test.support.verbose = 0
test.support.SHORT_TIMEOUT = test.support.LONG_TIMEOUT
names = [f"test.{module}.{part}".rstrip(".") for module, parts in SLICE.items() for part in parts]
suite = unittest.defaultTestLoader.loadTestsFromNames(names)
sys.exit(not unittest.TextTestRunner(resultclass=Outcomes).run(suite).wasSuccessful())
