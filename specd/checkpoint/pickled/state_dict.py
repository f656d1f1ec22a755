"""Parses the pickle of a state dict as data: nothing that it names is imported or called.

`pickle.Unpickler` is not used even with a restricted `find_class`, since a few bytes can make it allocate gigabytes
for its memo, or hash nested tuples until the stack overflows. Here, memory and time are linear in the pickle's size.
"""

import pickletools
from typing import Annotated, Any, Literal

import msgspec

STORAGE_TYPES = {  # the safetensors dtype and its size in bytes, by the class of a storage
    "torch.BFloat16Storage": ("BF16", 2),
    "torch.HalfStorage": ("F16", 2),
    "torch.FloatStorage": ("F32", 4),
    "torch.IntStorage": ("I32", 4),
    "torch.LongStorage": ("I64", 8),
    "torch.BoolStorage": ("BOOL", 1),
}
ORDERED_DICT = "collections.OrderedDict"
REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"
REBUILD_PARAMETER = "torch._utils._rebuild_parameter"
TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}  # by opcode

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
AxisCounts = Annotated[tuple[Count, ...], msgspec.Meta(max_length=8)]


class Storage(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The persistent id by which the pickle refers to the archive's entry data/KEY."""

    tag: Literal["storage"]
    class_name: str
    key: Annotated[str, msgspec.Meta(max_length=64)]
    device: str
    element_count: Count


class TensorView(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """The arguments of REBUILD_TENSOR, but for the optional flags that negate the values. The unit is an element."""

    storage: Storage
    offset: Count
    shape: AxisCounts
    strides: AxisCounts
    requires_grad: bool
    backward_hooks: Any


def parse_state_dict(content: bytes) -> dict[str, TensorView]:
    """Return the tensors in the pickle `content`, by name. Raise ValueError if it has anything else."""
    try:
        state_dict = _parse_pickle(content)
    except (LookupError, TypeError) as error:
        raise ValueError("its pickle is malformed") from error
    if not isinstance(state_dict, dict):
        raise ValueError("its pickle is not a state dict")
    views = {}
    for name, arguments in state_dict.items():
        try:
            views[name] = msgspec.convert(arguments, TensorView)
        except msgspec.ValidationError as error:
            raise ValueError(f"{name!r:.100} is not a plain tensor ({error!s:.100})") from error
    return views


def _parse_pickle(content: bytes) -> Any:
    """Return the pickled value, with its name for each global, and a tuple for each tensor and storage."""
    stacks: list[list[Any]] = [[]]  # MARK starts another
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(content):
        stack = stacks[-1]
        match opcode.name:
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":
                pass
            case "NONE" | "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINUNICODE" | "SHORT_BINUNICODE":
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                stacks.append([])
            case "TUPLE":
                stacks[-2].append(tuple(stacks.pop()))
            case name if name in TUPLE_LENGTHS:
                stack.append(_pop_values(stack, TUPLE_LENGTHS[name]))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = _pop_values(stack, 2) if opcode.name == "SETITEM" else stacks.pop()
                for key, value in zip(items[::2], items[1::2], strict=True):
                    if not isinstance(key, str):
                        raise ValueError("its pickle has a key that is not a string")
                    stacks[-1][-1][key] = value
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(_pop_values(stack, 2) if argument is None else str(argument).split(" "))
                if name not in (ORDERED_DICT, REBUILD_TENSOR, REBUILD_PARAMETER, *STORAGE_TYPES):
                    raise ValueError(
                        f"its pickle names {name!r:.100}, but only a state dict of bf16, fp16, fp32, int32, int64 "
                        "and bool tensors is supported"
                    )
                stack.append(name)
            case "REDUCE":
                stack.append(_represent_call(*_pop_values(stack, 2)))
            case "BUILD":  # the attributes of a state dict: the versions of its modules
                stack.pop()
            case name:
                raise ValueError(f"its pickle has the opcode {name}, which a state dict of tensors does not need")
    return stacks[0].pop()


def _pop_values(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple(reversed([stack.pop() for _ in range(count)]))


def _represent_call(function_name: Any, arguments: Any) -> Any:
    if function_name == ORDERED_DICT and not arguments:
        return {}
    if function_name == REBUILD_TENSOR:
        return arguments
    if function_name == REBUILD_PARAMETER:
        return arguments[0]
    raise ValueError("its pickle has a call that creates neither a tensor nor an empty dict")
