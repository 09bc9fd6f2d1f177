"""Trees, packages, archives and images: find the ELF files in them and lose nothing around those.

    container.py, formats/, registry.py    what a container is, each format, and telling them apart
    builtin.py, paths.py, rules.py         the built-in rules, the user's, and both together
    survey.py, scan.py                     what is to be done with each file
    walk.py                                reading, for `verify`; it never reaches the rewriter
    nested.py, tree.py, batch.py           hardening a container, a directory, and any input
    room.py, bmap.py, databases/           whether it fits, and what describes it from outside
    jobs.py, runner.py                     spreading the work

Workers only turn bytes into bytes. One process does all the writing, so the same jobs run inline,
in a local pool or on a cluster, and no worker can write after that process is killed.
"""
