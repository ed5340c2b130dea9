"""A memory's state, a tree of tensors and value types, as named tensors and a JSON outline."""

from typing import Any

import attrs
from torch import Tensor

from ..errors import MemopsError
from ..values import Cameras, Frames, Tokens

_VALUES: dict[str, type] = {cls.__name__: cls for cls in (Cameras, Frames, Tokens)}


def flatten(tree: Any) -> tuple[dict[str, Tensor], Any]:
    tensors: dict[str, Tensor] = {}

    def outline(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors[name := str(len(tensors))] = node
            return ["tensor", name, node.device.type != "cpu"]
        if type(node) in _VALUES.values():
            return [type(node).__name__, outline(attrs.asdict(node, recurse=False))]
        if type(node) is dict:
            return ["dict", [outline(item) for item in node.items()]]
        if type(node) in (list, tuple):
            return [type(node).__name__, [outline(item) for item in node]]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise MemopsError(
            f"a state cannot hold a {type(node).__name__}: use tensors, Cameras, Frames, Tokens, numbers and "
            "strings, in dicts, lists and tuples"
        )

    return tensors, outline(tree)


def unflatten(tensors: dict[str, Tensor], outline: Any, device: Any = "cpu") -> Any:
    """The inverse of `flatten`. Tensors that were on an accelerator go to `device`."""
    if not isinstance(outline, list):
        return outline
    kind, content = outline[:2]
    if kind == "tensor":
        return tensors[content].to(device if outline[2] else "cpu", copy=True)
    if kind in _VALUES:
        return _VALUES[kind](**unflatten(tensors, content, device))
    containers: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
    return containers[kind](unflatten(tensors, item, device) for item in content)


def size_in_bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in flatten(tree)[0].values())
