"""The checksums that package managers keep of installed files, so that they pass hardened ones.

lines.py                  what the databases have in common
dpkg.py, apk.py, rpm.py   each one's files
matching.py               which line is about which file, and renewing those in a container
installed.py              the same in a directory, where a kill may come between the two
"""
