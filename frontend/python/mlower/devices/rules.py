"""Which operands of an ATen operator may be on different devices.

By default none may. The exceptions are the operators that PyTorch's `native_functions.yaml` marks
`device_check: NoCheck` or composes from others, as far as their CUDA kernels then allow.
"""

import functools
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from mlower.devices.placements import UNDECIDED, Placement, placement_of, tensors_in


class Leeway(Enum):
    NONE = auto()
    HOST_SCALAR = auto()  # may be a zero-dimensional CPU tensor
    ANY_SCALAR = auto()  # may be a zero-dimensional tensor on any device
    HOST = auto()  # may be on the CPU
    ANY = auto()


# `TensorIterator` lets a CPU scalar join these, on either side. The few elementwise operators that
# are missing, such as `clamp`, `logaddexp` and `mse_loss`, refuse one.
BINARY = """
    add sub rsub mul div floor_divide remainder fmod pow atan2 hypot copysign heaviside ldexp xlogy
    special_xlog1py special_zeta maximum minimum fmax fmin eq ne lt le gt ge dist
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift lshift rshift ilshift irshift
"""
# These copy their second operand, or read only its shape or its one value.
COPYING = """
    copy fill bernoulli slice_scatter select_scatter diagonal_scatter as_strided_scatter
    set resize_as is_same_size is_set_to has_same_storage_numel new_zeros_with_same_feature_meta
    pack_padded_sequence
"""

# By an operator's name without outer underscores, and then by an argument's position.
LEEWAY: dict[str, dict[int, Leeway]] = {
    **{name: dict.fromkeys((0, 1), Leeway.HOST_SCALAR) for name in BINARY.split()},
    **{name: {1: Leeway.ANY} for name in COPYING.split()},
    **{
        name: {1: Leeway.ANY, 2: Leeway.ANY_SCALAR}
        for name in ("index_put", "index_put_impl", "unsafe_index_put")
    },
    "index": {1: Leeway.HOST},
    "unsafe_index": {1: Leeway.HOST},
    "index_fill": {3: Leeway.ANY},
    "masked_fill": {2: Leeway.HOST_SCALAR},
    "where": dict.fromkeys((0, 1, 2), Leeway.HOST_SCALAR),
    "lerp": {2: Leeway.HOST_SCALAR},
    "addcmul": {2: Leeway.HOST_SCALAR, 3: Leeway.ANY},  # 3: the factors of the foreach form
    "addcdiv": {3: Leeway.ANY},
    "binary_cross_entropy": {2: Leeway.HOST_SCALAR},
    "binary_cross_entropy_with_logits": dict.fromkeys((1, 2, 3), Leeway.HOST_SCALAR),
}

# Nothing is known about the operators of other libraries, so they may mix devices.
CHECKED_NAMESPACES = ("aten", "torchvision")


class Operand(NamedTuple):
    tensor: Any
    placement: Placement
    leeway: Leeway = Leeway.NONE

    @property
    def may_differ(self) -> bool:
        on_host = not self.placement.on_gpu
        match self.leeway:
            case Leeway.HOST_SCALAR:
                return on_host and self.tensor.dim() == 0
            case Leeway.ANY_SCALAR:
                return bool(self.tensor.dim() == 0)
            case Leeway.HOST:
                return on_host
        return self.leeway is Leeway.ANY


def operand(tensor: Any, leeway: Leeway = Leeway.NONE) -> Operand:
    return Operand(tensor, placement_of(tensor), leeway)


class Rule(NamedTuple):
    leeway: dict[int, Leeway]
    for_keywords: Leeway
    is_foreach: bool

    def groups(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[list[Operand]]:
        """The operands that must agree: all of them, or for a foreach operator, each row."""
        if not self.is_foreach:
            # A fused optimizer reads its `lr` wherever it is.
            named = tensors_in([value for name, value in kwargs.items() if name != "lr"])
            yield [*self._operands(args), *(operand(each, self.for_keywords) for each in named)]
            return
        for row in range(next(len(each) for each in args if isinstance(each, list))):
            yield self._operands([a[row] if isinstance(a, list) else a for a in args])

    def _operands(self, args: Sequence[Any]) -> list[Operand]:
        return [
            operand(tensor, self.leeway.get(position, Leeway.NONE))
            for position, argument in enumerate(args)
            for tensor in tensors_in(argument)
        ]


@functools.cache
def rule_for(operator: Any) -> Rule:
    name, arguments = operator._opname.strip("_"), operator._schema.arguments
    if operator.namespace not in CHECKED_NAMESPACES:
        return Rule(dict.fromkeys(range(len(arguments)), Leeway.ANY), Leeway.ANY, False)
    leeway = dict(LEEWAY.get(name.removeprefix("foreach_"), {}))
    if arguments and arguments[0].is_write:
        leeway.pop(0, None)  # the result of `scalar += x` would have to be on the CPU
    return Rule(leeway, Leeway.NONE, name.startswith("foreach_"))


def join(operands: list[Operand]) -> tuple[Operand | None, list[Operand]]:
    """The operand whose device the result takes, and those that are on a wrong one.

    In a conflict a GPU wins over the CPU, and a parameter's GPU over another GPU, because that is
    how the user would mend it.
    """
    bound = [each for each in operands if not each.may_differ] or operands
    decided = [each for each in bound if each.placement is not UNDECIDED]
    if not decided:
        return None, []
    leader = decided[0]
    if all(each.placement.device == leader.placement.device for each in decided):
        return leader, []
    leader = max(decided, key=lambda each: (each.placement.on_gpu, is_weight(each.tensor)))
    return leader, [each for each in decided if each.placement.device != leader.placement.device]


def is_weight(tensor: Any) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return bool(base.is_leaf and base.requires_grad)
