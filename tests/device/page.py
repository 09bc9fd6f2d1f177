"""docs/debian.md, whose commands the tests run."""

import re

from tests.support.tools import REPOSITORY

KERNEL_STEPS = ("Build the kernel", "Install the kernel")
OTHER_STEPS = ("Harden the image", "Hook apt", "Update and check")


def steps():
    """{heading: its commands}"""
    sections = (REPOSITORY / "docs/debian.md").read_text().split("\n## ")[1:]
    found = {s.split("\n")[0]: "".join(re.findall(r"(?s)```sh\n(.*?)```", s)) for s in sections}
    return {heading: script for heading, script in found.items() if script}
