"""bitbake.py CLASS DIRECTORY [NAME=VALUE]...

Has BitBake's own library parse a class and run its ROOTFS_POSTPROCESS_COMMAND, as OpenEmbedded's
image class does since Scarthgap; or what it adds to a kernel's do_patch and do_configure. Prints
the variables on which that command's hash depends.
"""

import os
import sys
from unittest.mock import Mock

sys.modules |= dict.fromkeys(("hashserv", "hashserv.client"), Mock())  # PyPI's copy has no server.

import bb.build  # noqa: E402
import bb.parse  # noqa: E402

path, directory, *settings = sys.argv[1:]
data = bb.data.init()
variables = {
    **dict.fromkeys(("T", "B", "TMPDIR", "IMGDEPLOYDIR", "BBPATH"), directory),
    "IMAGE_ROOTFS": f"{directory}/rootfs",
    "IMAGE_LINK_NAME": "image",
    "OVERRIDES": "aarch64",
    "PATH": os.environ["PATH"],
    "__bbclasstype": "recipe",
    **dict(each.split("=", 1) for each in settings),
}
for name, value in variables.items():
    data.setVar(name, value)
data.setVarFlag("PATH", "export", "1")
bb.parse.siggen = bb.siggen.init(data)
bb.parse.handle(path, data, True)

commands = data.getVar("ROOTFS_POSTPROCESS_COMMAND")
commands = commands or data.getVarFlag("do_patch", "postfuncs") + " do_configure"
data.setVarFlag("do_configure", "func", "1")
data.setVar("do_rootfs", "true")
data.setVarFlag("do_rootfs", "vardeps", commands)
data.setVar("__BBTASKS", ["do_rootfs"])
print(*bb.data.generate_dependencies(data, frozenset())[1], flush=True)
for command in commands.replace(";", " ").split():
    try:
        bb.build.exec_func(command, data)
    except bb.process.ExecutionError as error:
        sys.exit(str(error))
