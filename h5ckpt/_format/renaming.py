"""Moves the nodes of a tree to other paths, for `rename=` and `convert --rename`."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from h5ckpt._errors import CheckpointError, listed, warn
from h5ckpt._format.nodes import TENSOR_TYPES, Node, Tagged, bare, children, dict_node, join, names_for, type_of

Rename = Mapping[str, str] | Callable[[str], str | None] | None

# The members of these are not for moving.
_WHOLE_TYPES = (*TENSOR_TYPES, "per_rank", "variants", "set", "frozenset", "slice", "object_array")


class _Move(NamedTuple):
    old: str
    new: str | None
    key: Node
    node: Node
    versions: dict[str, Node]  # of the modules in the state dict that it comes from


def check_rename(rename: Rename) -> None:
    prefixes = isinstance(rename, Mapping) and all(isinstance(text, str) for pair in rename.items() for text in pair)
    if not (rename is None or prefixes or callable(rename)):
        raise TypeError(f"rename must be a dict of prefixes, old to new, or a function of a path, not {rename!r}")


def renamed(tree: Node, rename: Rename, file: str) -> Node:
    """Return the tree with each value at its new path. The longest matching prefix counts."""
    if not rename or _members(tree) is None:
        return tree
    paths = list(_leaf_paths(tree, ""))
    if isinstance(rename, Mapping):
        prefixes = sorted(rename, key=len, reverse=True)
        found = {path: next((old for old in prefixes if path.startswith(old)), None) for path in paths}
        new_paths = {path: path if old is None else rename[old] + path[len(old) :] for path, old in found.items()}
        for old in set(prefixes) - set(found.values()):
            warn(f"{file}: no path starts with {old!r}, which is to be renamed. They look like {listed(paths, 3)}.")
    else:
        new_paths = {path: rename(path) for path in paths}  # type: ignore[misc]
    if odd := [path for path, new in new_paths.items() if not isinstance(new, str | None)]:
        raise TypeError(f"rename gave {new_paths[odd[0]]!r} for {odd[0]!r}. Return a path, or None to leave it out.")
    moves: list[_Move] = []
    root = _OpenContainer(_without_moved(tree, "", new_paths, moves))
    for move in moves:
        if move.new is not None:
            root.put(move, [name for name in move.new.split("/") if name], file)
    return root.finished()


def _members(node: Node) -> list[tuple[str, Node]] | None:
    return None if type_of(node) in _WHOLE_TYPES else children(node) or None


def _keys(node: Node, count: int) -> list[Node]:
    return node["keys"] if isinstance(node, dict) and "keys" in node else list(range(count))


def _leaf_paths(node: Node, path: str) -> Iterator[str]:
    members = _members(node)
    if members is None:
        yield path
    for name, member in members or ():
        yield from _leaf_paths(member, join(path, name))


def _common_move(node: Node, path: str, new_paths: Mapping[str, str | None]) -> set[str | None]:
    """Return where each leaf would take this node along to. "/" stands for a leaf that would not."""
    found: set[str | None] = set()
    for leaf in _leaf_paths(node, path):
        new, rest = new_paths[leaf], leaf[len(path) :]
        takes_along = new is not None and new.endswith(rest) and new.removesuffix(rest).strip("/")
        found.add(None if new is None else new.removesuffix(rest) if takes_along else "/")
    return found


def _without_moved(node: Node, path: str, new_paths: Mapping[str, str | None], moves: list[_Move]) -> Node:
    """Containers move whole where they can, so that their types and the types of their keys stay."""
    node = bare(node)
    members, kept, versions = _members(node) or [], [], _versions(node)
    for key, (name, member) in zip(_keys(node, len(members)), members, strict=True):
        old = join(path, name)
        new, *others = _common_move(member, old, new_paths)
        if _members(member) is not None and (others or new == "/"):
            if _members(rest := _without_moved(member, old, new_paths, moves)) is not None:
                kept.append((key, rest))
        elif new == old:
            kept.append((key, member))
        else:
            moves.append(_Move(old, new, key, member, versions))
    return _with_members(node, [key for key, _ in kept], [member for _, member in kept])


def _with_members(node: Node, keys: list[Node], values: list[Node]) -> Node:
    """A sequence or a record whose keys change becomes a dict."""
    if keys == _keys(node, len(_members(node) or ())):
        if isinstance(node, dict):
            return {**node, "values": values} if "keys" in node else {**node, "items": values}
        return values
    if isinstance(node, dict) and node["type"] == "ordered_dict":
        return {**node, "keys": keys, "values": values}
    return {"type": "dict", "keys": keys, "values": values}


def _versions(node: Node) -> dict[str, Node]:
    attributes = node.get("attributes") if isinstance(node, dict) else None
    if attributes is None or "_metadata" not in attributes["keys"]:
        return {}
    versions = attributes["values"][attributes["keys"].index("_metadata")]
    if not isinstance(versions, dict) or "keys" not in versions:
        return {}
    return dict(zip(map(str, versions["keys"]), versions["values"], strict=True))


class _OpenContainer:
    """A container that is being added to."""

    def __init__(self, node: Node) -> None:
        members = children(node) or []
        self._node, self._versions, self._new_versions = node, _versions(node), False
        keys = _keys(node, len(members))
        self._members: dict[str, tuple[Node, Node | _OpenContainer]] = {
            name: (key, member) for key, (name, member) in zip(keys, members, strict=True)
        }

    def put(self, move: _Move, names: list[str], file: str) -> None:
        name, there = names[0] if names else "", self._members.get(names[0]) if names else None
        is_last = len(names) <= 1
        if not names or (there and (is_last or not (isinstance(there[1], _OpenContainer) or _members(there[1])))):
            if not (there and _members(move.node) and (isinstance(there[1], _OpenContainer) or _members(there[1]))):
                raise CheckpointError(
                    f"{file}: {move.old!r} cannot be renamed to {move.new!r}, which is taken. "
                    "Give each value a path of its own."
                )
            members = _members(move.node) or []
            for key, (below, member) in zip(_keys(move.node, len(members)), members, strict=True):
                self.put(
                    _Move(join(move.old, below), join(move.new or "", below), key, member, _versions(move.node)),
                    [name, below],
                    file,
                )
        elif is_last:
            self._members[name] = move.key if names_for([move.key]) == [name] else unquote(name), move.node
            self._carry_versions(move, name)
        else:
            key, branch = there or (unquote(name), dict_node({}))
            branch = branch if isinstance(branch, _OpenContainer) else _OpenContainer(branch)
            self._members[name] = key, branch
            branch.put(move, names[1:], file)

    def _carry_versions(self, move: _Move, name: str) -> None:
        """A module's version follows its tensors, as do those of the modules around it that keep their names."""
        old, new = str(move.key).split("."), unquote(name).split(".")
        for count in range(1, min(len(old), len(new)) + 1):
            if old[-count] != new[-count]:
                break
            if (prefix := ".".join(old[:-count])) in move.versions:
                self._versions[".".join(new[:-count])], self._new_versions = move.versions[prefix], True

    def finished(self) -> Node:
        keys = [key for key, _ in self._members.values()]
        values = [
            member.finished() if isinstance(member, _OpenContainer) else member for _, member in self._members.values()
        ]
        if not self._new_versions:
            return _with_members(self._node, keys, values)
        attributes: Tagged = {"keys": ["_metadata"], "values": [{**dict_node(self._versions), "type": "ordered_dict"}]}
        return {"type": "ordered_dict", "keys": keys, "values": values, "attributes": attributes}
