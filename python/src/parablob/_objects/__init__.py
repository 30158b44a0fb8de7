"""Restoring live objects in place. `restore.py` has the phases, and is the file to read first.

The *plan* is the library's list of which saved tensor goes into which target. To *claim* a name
tells the plan that an object wants it, so it counts as missing if the checkpoint lacks it. To *pass
over* a name tells it that the plain values there are not needed, so they do not count as unused.
"""
