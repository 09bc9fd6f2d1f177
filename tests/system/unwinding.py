"""programs/unwind.cc, and what each of its cases prints."""

from tests.support.tools import cross_compile
from tests.system.builds import PROGRAMS

_DEPTHS = "".join(f"depth {depth}\n" for depth in [0, *[1, 2, 3, 4, 3, 2, 1, 0] * 2])
EXPECTED = {
    "exceptions": "left inner\nleft outer\ncaught\n" * 2,
    "cancellation": "left blocked\ncancelled\nleft exiting\nexited\n",
    "every_instruction": _DEPTHS + "many steps\nstatus 0\n",
    "next_symbol": "found libc's\n",
    "jumps": "out of a callback\nout of a handler\n",
    "contexts": "suspended\nfinished\n",
    "processes": "fork 11\nvfork 12\nposix_spawn 13\n",
}


def build_unwind(target, *flags):
    # The linker gives PLT entries no unwind tables, so even the original's trace would stop there.
    options = ("-mbranch-protection=standard", "-fno-plt", "-pthread")
    return cross_compile(PROGRAMS / "unwind.cc", target, *options, *flags)
