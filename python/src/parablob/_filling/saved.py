"""A checkpoint's tree before its tensors are read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._errors import InvalidError
from .._native import Buffer, Tagged, flat_part
from .._types import DECODERS

Rename = Callable[[str], str | None] | Mapping[str, str | None]

_ONE_VALUE = ("torch.", "numpy.", "parablob.pairs", "pickle:torch._")
"""Under these tags, the parts mean nothing alone."""
_WRAPPERS = ("torch.nn.Parameter", "requires_grad")


def unread(tag: str | None, value: Any) -> Any:
    """The hook that leaves every tag and buffer as it is."""
    return value if tag is None else Tagged(tag, value)


def is_companion(node: Any) -> bool:
    return isinstance(node, Tagged) and node.tag == "parablob.companion"


def without_companions(tree: Any) -> Any:
    if not any(is_companion(child) for _, child in children(tree)):
        return tree
    return {key: child for key, child in children(tree) if not is_companion(child)}


def joined(prefix: str | None, part: str) -> str:
    return part if prefix is None else f"{prefix}.{part}"


def untagged(node: Any) -> Any:
    while isinstance(node, Tagged):
        node = node.value
    return node


def buffer_of(node: Any) -> Buffer | None:
    """The blob, if its elements are the tensor's."""
    while isinstance(node, Tagged) and node.tag not in DECODERS:
        if node.tag.startswith("torch.view:"):
            return None
        node = node.value
    return node if isinstance(node, Buffer) else None


def children(node: Any) -> list[tuple[Any, Any]]:
    node = untagged(node)
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def buffers(node: Any) -> Iterator[Buffer]:
    if isinstance(untagged(node), Buffer):
        yield untagged(node)
    for _, child in children(node):
        yield from buffers(child)


def _is_one_value(node: Any) -> bool:
    while isinstance(node, Tagged) and node.tag in _WRAPPERS:
        node = node.value
    return isinstance(node, Tagged) and node.tag.startswith(_ONE_VALUE)


def _by_prefix(table: Mapping[str, str | None], name: str) -> str | None:
    """The longest key that is the name, or whole parts of its start, is replaced."""
    for old in sorted(table, key=len, reverse=True):
        stem = old.removesuffix(".")
        if not stem or name == stem or name.startswith(f"{stem}."):
            if (new := table[old]) is None:
                return None
            rest = name[len(stem) :].removeprefix(".")
            return ".".join(part for part in (new.removesuffix("."), rest) if part)
    return name


class Saved:
    """The values of a tree by flat name, and the versions that torch noted of its modules."""

    def __init__(self, tree: Any, is_whole: Callable[[str], bool]) -> None:
        self.values: dict[str, Any] = {}
        self.versions: dict[str, Any] = {}
        self._is_whole = is_whole
        self._visit(tree, None)

    def _visit(self, node: Any, name: str | None) -> None:
        found = children(node)
        if _is_one_value(node) or self._is_whole(name or ""):
            self._add(name or "", node)
        elif not found and (name is not None or isinstance(untagged(node), Buffer)):
            self._add("blob" if name is None else name, node)
        else:
            for key, child in found:
                if key == "_metadata" and isinstance(child, Tagged) and child.tag == "attribute":
                    for path, version in children(child):
                        self.versions[joined(name, path) if path else name or ""] = version
                else:
                    self._visit(child, joined(name, flat_part(key)))

    def _add(self, name: str, node: Any) -> None:
        if name in self.values and any(buffers([node, self.values[name]])):
            raise InvalidError(f"{name!r}: two saved values have this flat name")
        self.values[name] = node

    def rename(self, rename: Rename) -> None:
        """A name that becomes None is dropped. Modules' versions follow their values."""
        values, versions = self.values, dict(self.versions)
        self.values = {}
        for old, node in values.items():
            new = _by_prefix(rename, old) if isinstance(rename, Mapping) else rename(old)
            if new is None:
                continue
            self._add(new, node)
            path, new_path = old, new
            while path != new_path and path and new_path:
                path, new_path = path.rpartition(".")[0], new_path.rpartition(".")[0]
                if path in versions:
                    self.versions[new_path] = versions[path]

    def keep_under(self, key: str) -> None:
        def within(table: dict[str, Any]) -> dict[str, Any]:
            inside = (name for name in table if name == key or name.startswith(f"{key}."))
            return {name[len(key) + 1 :]: table[name] for name in inside}

        self.values, self.versions = within(self.values), within(self.versions)
