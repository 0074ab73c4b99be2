"""Gives each variable that is not saved a name in the description, and checks what shares memory."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from mlower.errors import ExportError
from mlower.exporter.literals import pattern_literal, tensor_literal
from mlower.exporter.snapshot import Keys, Snapshot, spell_keys
from mlower.exporter.steps import Value
from mlower.exporter.tree import Kind, Place, free_name, is_name
from mlower.exporter.variables import Variable, by_storage, overlap

LARGEST_INLINE = 256  # elements of a constant that is written where it is used
LARGEST_LITERAL = 1_000_000  # elements. A larger constant goes into the weights file.


class Homes:
    """Finds the module that declares a variable: its holder, or the nearest above that can."""

    def __init__(self, root: Place, snapshot: Snapshot) -> None:
        self.root, self.snapshot = root, snapshot
        self.by_path = {place.path: place for place in root.walk()}
        self.by_keys: dict[Keys | None, list[Place]] = collections.defaultdict(list)
        for place in root.walk():
            if hasattr(place.holder, "_modules"):
                self.by_keys[snapshot.first_keys.get(id(place.holder))].append(place)

    def holders(self, keys: Keys) -> tuple[list[Place], list[str]]:
        """The places of the last module on the way to a slot, and the names from there on."""
        for length in range(len(keys), 0, -1):
            if keys[:length] in self.by_keys:
                return self.by_keys[keys[:length]], spell_keys(keys[length:])
        return [], spell_keys(keys[1:])

    def attributes(self, variable: Variable) -> list[tuple[Place, str]]:
        """Where it is an attribute of a module that is not built in."""
        found = [self.holders(keys) for keys in variable.slots]
        return [
            (place, names[0])
            for places, names in found
            for place in places
            if place.kind is Kind.OWN
            and len(names) == 1
            and names[0] in vars(place.holder) | place.holder._buffers
        ]

    def nearest(self, variable: Variable) -> list[tuple[Place, str]]:
        places, names = self.holders(variable.slots[0])
        place = places[0] if places else self.root
        while place.path and place.kind is not Kind.OWN:
            place, names = self.by_path[place.path[:-1]], [place.path[-1], *names]
        wish = re.sub(r"\W", "_", "_".join(names[-4:]), flags=re.ASCII).strip("_")
        name = free_name(wish if is_name(wish) else f"tensor_{wish}", place.is_taken)
        return [(each, name) for each in self.by_path.values() if each.holder is place.holder]

    def declare(self, variable: Variable, value: Value, changes: bool) -> None:
        tensor, homes = variable.tensor, self.attributes(variable)
        if not (homes or changes) and tensor.numel() <= LARGEST_INLINE:
            value.constant = tensor_literal(tensor)
            return
        is_saved = not changes and tensor.numel() > LARGEST_LITERAL and not pattern_literal(tensor)
        for place, name in homes or self.nearest(variable):
            (place.buffers if is_saved else place.state)[name] = tensor
            value.paths.append((*place.path, name))


def overlapping(variables: Iterable[Variable]) -> list[tuple[Variable, Variable]]:
    """The pairs that share memory in PyTorch, and are apart in the description."""
    groups = by_storage(variable for variable in variables if not variable.base)
    pairs = (pair for group in groups for pair in itertools.combinations(group, 2))
    return [(first, second) for first, second in pairs if overlap(first.tensor, second.tensor)]


def check_sharing(
    pairs: Sequence[tuple[Variable, Variable]],
    written: Collection[Variable],
    used: Collection[Variable],
    snapshot: Snapshot,
) -> None:
    """A write into one of a pair would not reach the other. An optimizer's update is one too."""
    for first, second in pairs:
        for one, other in ((first, second), (second, first)):
            if one in written and (other in used or other.paths):
                raise ExportError(
                    f"`{one.name}` shares its memory with `{other.name}`, and is written in place; "
                    "give one of them a `.clone()`, or use one tensor for both",
                    snapshot.line_of(other.name.rpartition(".")[2]),
                )
