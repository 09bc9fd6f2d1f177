"""Build the patched kernel and run commands on it under QEMU.

``patch`` joins the kernel sources into one diff, ``hunks`` applies it and ``fit`` checks a tree.
``tree`` prepares a Linux tree and ``kbuild`` runs make in it, for ``build`` (the guest's kernel)
and ``package`` (a board's). ``initramfs`` packs the guest's first process (``init/``), ``qemu``
drives the emulator and ``guest`` runs one command.
"""
