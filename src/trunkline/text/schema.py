"""Works out which types a JSON schema allows for a value, through references and unions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

Option: TypeAlias = Mapping[str, Any]  # one way to satisfy a schema, without `$ref` or a choice at its top

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_BY_CLASS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_TYPE_BY_KEYWORD = {"properties": "object", "items": "array", "prefixItems": "array", "pattern": "string"}
_OTHER_KEYS = -1
_MAX_TAGGED = 256  # options in a union that a tag chooses from
_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
# References can make a short schema expand without end, and the parser reads it on the event loop. So
# the work on a tool's schema is limited. Each listed value or key counts 1.
_MAX_WORK, _WORK_PER_NODE = 2**20, 64


def type_of(value: Any) -> str:
    return _TYPE_BY_CLASS.get(type(value), "null")


def choices_of(option: Option) -> list[Any] | None:
    """Returns the values of its `const` or `enum`, if it has one."""
    listed = [option["const"]] if "const" in option else option.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(option: Option) -> set[str]:
    """Returns the types that it allows, or an empty set if it does not say."""
    named = option.get("type")
    types = {each for each in (named if isinstance(named, list) else [named]) if each in TYPES}
    if not types and (choices := choices_of(option)):
        types = set(map(type_of, choices))
    types = types or {kind for keyword, kind in _TYPE_BY_KEYWORD.items() if keyword in option}
    return types | {"null"} if types and option.get("nullable") is True else types


def follow(reference: Any, root: Any) -> Any:
    """Resolves a `$ref`. Returns None unless it points into `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list) and name.isdecimal() and len(name) < 9 and int(name) < len(node):
            node = node[int(name)]
        else:
            node = node.get(name) if isinstance(node, Mapping) else None
    return node


class _TooLargeError(Exception):
    pass


class _WorkLimit:
    left = _MAX_WORK

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise _TooLargeError


class Schema:
    """A value fits if it fits any of the `nodes`. Malformed keywords restrict nothing."""

    def __init__(self, nodes: Sequence[Any], root: Any, work_limit: _WorkLimit | None = None) -> None:
        self.nodes, self.root = nodes, root
        self._work_limit = work_limit or _WorkLimit()
        self._children: dict[str | int | tuple[int, ...], Schema] = {}

    @classmethod
    def of(cls, root: Any) -> "Schema":
        return cls([root], root)

    @cached_property
    def options(self) -> list[Option] | None:
        """The alternatives, with references and unions expanded. None if there are too many."""
        try:
            return [option for node in self.nodes for option in self._expand(node)]
        except (_TooLargeError, RecursionError):
            return None

    @cached_property
    def types(self) -> frozenset[str]:
        """The allowed types. Empty if any type is allowed."""
        each = [types_of(option) for option in self.options or ()]
        return frozenset().union(*each) if all(each) else frozenset()

    @cached_property
    def listed_strings(self) -> frozenset[str]:
        listed = (choice for option in self.options or () for choice in choices_of(option) or ())
        return frozenset(choice for choice in listed if isinstance(choice, str))

    @cached_property
    def takes_any_string(self) -> bool:
        listed = (choices_of(option) for option in self.options or () if "string" in types_of(option))
        return not self.types or None in listed

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for option in self.options or () for key in as_mapping(option.get("properties")))

    def member(self, key: str) -> "Schema":
        """Returns a member's schema. `patternProperties` are not matched: an unknown key may fit any."""
        name = key if key in self.keys else _OTHER_KEYS
        if name not in self._children:
            options = self.options or ()
            if name == key:
                nodes = [as_mapping(option.get("properties")).get(key, False) for option in options]
            else:
                nodes = [option.get("additionalProperties", False) for option in options]
                for option in options:
                    nodes += as_mapping(option.get("patternProperties")).values()
            self._children[name] = Schema(nodes, self.root, self._work_limit)
        return self._children[name]

    def item(self, index: int) -> "Schema":
        index = min(index, self._longest_prefix)
        if index not in self._children:
            nodes = [item_of(option, index) for option in self.options or () if "array" in types_of(option)]
            self._children[index] = Schema(nodes, self.root, self._work_limit)
        return self._children[index]

    def narrowed_by(self, members: Mapping[str, str]) -> "Schema":
        """Drops the options that an object with these string members cannot fit, as in a tagged union."""
        options = self.options or ()
        if not 1 < len(options) <= _MAX_TAGGED:
            return self
        fitting = tuple(
            index
            for index, tags in enumerate(self._tags)
            if all(members[key] in tags[key] for key in members.keys() & tags.keys())
        )
        if fitting not in self._children:
            kept = [options[index] for index in fitting]
            self._children[fitting] = Schema(kept, self.root, self._work_limit)
        return self._children[fitting] if fitting else self

    @cached_property
    def _tags(self) -> list[dict[str, set[str]]]:
        """For each option, the keys that have one value or a few."""
        properties = (as_mapping(option.get("properties")).items() for option in self.options or ())
        listed = ([(key, choices_of(as_mapping(node))) for key, node in each] for each in properties)
        return [
            {key: set(map(str, tags)) for key, tags in each if tags and len(tags) <= 8} for each in listed
        ]

    @cached_property
    def _longest_prefix(self) -> int:
        return max((len(prefix_of(option)) for option in self.options or ()), default=0)

    def _expand(self, node: Any) -> Iterator[Option]:
        if node is False or node == {"not": {}}:  # the second is zod's "undefined"
            return
        node = as_mapping(node)
        listings = (node.get("enum"), node.get("properties"))
        size = sum(len(each) for each in listings if isinstance(each, list | Mapping))
        self._work_limit.spend(_WORK_PER_NODE + size)
        keyword = next((each for each in ("$ref", "allOf", "anyOf", "oneOf") if each in node), None)
        if keyword is None:
            yield node
            return
        rest = {key: value for key, value in node.items() if key != keyword}
        parts = [follow(node[keyword], self.root)] if keyword == "$ref" else as_list(node[keyword])
        if keyword == "allOf":
            rest, parts = rest | ({"allOf": parts[1:]} if parts[1:] else {}), parts[:1]
        others = list(self._expand(rest))
        for part in parts or [{}]:
            for option in self._expand(part):
                for other in others:
                    merged = _merge(option, other)
                    self._work_limit.spend(_WORK_PER_NODE + len(choices_of(merged) or ()))
                    yield merged


def prefix_of(option: Option) -> list[Any]:
    """The schemas of an array's first items. Older drafts list them as `items`."""
    return as_list(option.get("prefixItems", option.get("items")))


def item_of(option: Option, index: int) -> Any:
    prefix, items = prefix_of(option), option.get("items", True)
    if index < len(prefix):
        return prefix[index]
    return option.get("additionalItems", True) if isinstance(items, list) else items


def _merge(first: Option, second: Option) -> Option:
    """Intersects two options. A conflicting keyword of the first goes under `allOf`, for a grammar to use."""
    merged = {**first, **second}
    for key in (first.keys() & second.keys()) - _ANNOTATIONS:
        ours, theirs = first[key], second[key]
        if key in ("required", "allOf"):
            merged[key] = [*as_list(ours), *as_list(theirs)]
        elif key == "properties":
            ours, theirs = as_mapping(ours), as_mapping(theirs)
            shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[key] = {**ours, **theirs, **shared}
        elif key == "type" and (common := types_of({key: ours}) & types_of({key: theirs})):
            merged[key] = sorted(common)
        elif ours != theirs:
            merged["allOf"] = [*as_list(merged.get("allOf")), {key: ours}]
    return merged


def as_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
