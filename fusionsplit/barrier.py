"""One barrier, as plain data."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["plugin", "output", "split"]

#: In order of what they cost the user.
KINDS: tuple[Kind, ...] = ("plugin", "output", "split")


@dataclass(frozen=True, order=True)
class Barrier:
    kind: Kind
    #: The guarded tensor, for `plugin` and `output`.
    tensor: str = ""
    #: The label of a stage's last node, for `split`.
    after: str = ""
    #: The subgraph that holds the barrier, outermost first, each as "node label/attribute".
    scope: tuple[str, ...] = ()
    #: The label of the one node that reads through the barrier; empty when every reader does.
    before: str = ""


Placement = frozenset[Barrier]
NONE: Placement = frozenset()
