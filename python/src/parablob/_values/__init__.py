"""Each library's types, to and from tagged values. docs/python-types.md lists the tags."""
