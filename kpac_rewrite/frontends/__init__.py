"""Builds the optional front ends, whose sources are in libkpac/ and gcc-plugin/."""
