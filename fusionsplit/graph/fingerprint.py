"""Recording barriers so that they can be found again in a re-exported model.

A barrier is anchored to a node. Nodes with equal surroundings are twins, as in the repeated blocks of a
transformer. For each width of surroundings, a fingerprint holds the hash, the number of twins, and how many
of them lie nearer the inputs. A place is found again at the widest surroundings that have as many twins as
before. Names decide only where structure cannot, since a shifted name may now belong to another node.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from fusionsplit.barrier import KINDS, Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph.scopes import Scope, in_words, qualified
from fusionsplit.graph.structure import Surroundings, survey_structure
from fusionsplit.graph.walk import reads

Record = dict[str, Any]


def describe(proto: onnx.ModelProto, barriers: Iterable[Barrier]) -> list[Record]:
    """The records that report.json keeps for barriers of the unpatched `proto`, in graph order."""
    barriers = sorted(set(barriers))
    if not barriers:
        return []
    index = _Index(proto)
    anchored = [(barrier, *index.anchor(barrier)) for barrier in barriers]
    anchored.sort(key=lambda each: (each[1].scope, each[1].index))
    return [_record(index, *each) for each in anchored]


def locate(proto: onnx.ModelProto, records: Iterable[Record]) -> list[Barrier]:
    """The barriers that `describe` recorded for another export of the same network."""
    index = _Index(proto)
    try:
        return [_locate(index, record) for record in records]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"The report holds a malformed barrier: {error!r}.") from None


class _Index:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.twins: dict[tuple[int, str], list[Surroundings]] = defaultdict(list)
        self.nodes: dict[tuple[Scope, str], Surroundings] = {}
        self.producers: dict[tuple[Scope, str], Surroundings] = {}
        self.first_readers: dict[tuple[Scope, str], Surroundings] = {}
        for place in survey_structure(proto):
            for level in enumerate(place.hashes):
                self.twins[level].append(place)
            self.nodes[place.scope, place.label] = place
            self.producers.update(((place.scope, name), place) for name in place.node.output)
            for name in reads(place.node):
                self.first_readers.setdefault((place.scope, name), place)
        #: Per group of twins, the one at each rank of depth. Twins at equal depth have no rank.
        self._ranked: dict[tuple[int, str], dict[int, Surroundings]] = {}
        self._ranks: dict[tuple[int, int], int] = {}

    def find(self, barrier: Barrier) -> tuple[Surroundings, dict[str, int]] | None:
        """The node that a barrier hangs on, and by which of its outputs or inputs."""
        if barrier.kind == "split":
            place = self.nodes.get(((), barrier.after))
            return (place, {}) if place else None
        key = barrier.scope, barrier.tensor
        if not barrier.before and (place := self.producers.get(key)):
            return place, {"output": list(place.node.output).index(barrier.tensor)}
        place = self.nodes.get((key[0], barrier.before)) if barrier.before else self.first_readers.get(key)
        if place and barrier.tensor in (names := reads(place.node)):
            return place, {"input": names.index(barrier.tensor)}
        return None

    def anchor(self, barrier: Barrier) -> tuple[Surroundings, dict[str, int]]:
        if found := self.find(barrier):
            return found
        raise BadInput(f"The model has no place for the {in_words(barrier)}.")

    def ranked(self, level: int, digest: str) -> dict[int, Surroundings]:
        if (level, digest) not in self._ranked:
            twins = sorted(self.twins[level, digest], key=lambda place: place.depth)
            depths = [None, *(place.depth for place in twins), None]
            ranked = {n: place for n, place in enumerate(twins) if depths[n] != place.depth != depths[n + 2]}
            self._ranked[level, digest] = ranked
            self._ranks.update(((level, id(place)), rank) for rank, place in ranked.items())
        return self._ranked[level, digest]

    def rank(self, level: int, place: Surroundings) -> int | None:
        self.ranked(level, place.hashes[level])
        return self._ranks.get((level, id(place)))


def _record(index: _Index, barrier: Barrier, place: Surroundings, slot: dict[str, int]) -> Record:
    record: Record = {"kind": barrier.kind}
    if barrier.kind == "split":
        record["after"] = barrier.after
    else:
        producer = index.producers.get((barrier.scope, barrier.tensor))
        record |= {"tensor": barrier.tensor, "node": producer.label if producer else ""}
    if barrier.scope:
        record["scope"] = list(barrier.scope)
    if barrier.before:
        record["before"] = barrier.before
    levels = [
        [digest, len(index.twins[level, digest]), index.rank(level, place)]
        for level, digest in enumerate(place.hashes)
    ]
    fingerprint = {"op": place.node.op_type, **slot, "names": place.names, "surroundings": levels}
    return record | {"position": place.index, "fingerprint": fingerprint}


def named_barrier(record: Record) -> Barrier:
    """The barrier that a record names in the model that it was written for."""
    if record["kind"] not in KINDS:
        raise ValueError(f"unknown kind {record['kind']!r}")
    return Barrier(
        record["kind"],
        tensor="" if record["kind"] == "split" else record["tensor"],
        after=record["after"] if record["kind"] == "split" else "",
        scope=tuple(record.get("scope", ())),
        before=record.get("before", ""),
    )


def _locate(index: _Index, record: Record) -> Barrier:
    named = named_barrier(record)
    if "fingerprint" not in record:
        index.anchor(named)
        return named
    fingerprint = record["fingerprint"]
    place = _match(index, named, fingerprint["surroundings"], fingerprint["names"])
    if named.kind == "split":
        return Barrier("split", after=place.label)
    side = "output" if "output" in fingerprint else "input"
    names = list(place.node.output) if side == "output" else reads(place.node)
    if fingerprint[side] >= len(names):
        raise BadInput(f"Cannot place the {in_words(named)}: node {place.label!r} no longer has that {side}.")
    before = place.label if named.before else ""
    return Barrier(named.kind, names[fingerprint[side]], scope=place.scope, before=before)


def _match(index: _Index, named: Barrier, levels: list[list[Any]], names: str) -> Surroundings:
    namesake = found[0] if (found := index.find(named)) and found[0].names == names else None
    # The namesake, once it is seen to be one of the twins; and the twins among which structure cannot choose.
    fitting: Surroundings | None = None
    rivals: Sequence[Surroundings | None] = []
    for level, (digest, count, rank) in enumerate(levels):
        twins = index.twins[level, digest]
        if len(twins) == count and (place := index.ranked(level, digest).get(rank)):
            if fitting in (None, place) and not _displaced(index, namesake, place, levels):
                return place
            fitting, rivals = None, [place, fitting or namesake]
            break
        rivals = rivals or twins
        if namesake and namesake.hashes[level] == digest:
            fitting = namesake
    if fitting:
        return fitting
    if not rivals:
        raise BadInput(
            f"Cannot place the {in_words(named)}: nothing in this model has the same surroundings. "
            "Run `fusionsplit auto` on it."
        )
    listed = ", ".join(repr(qualified(place.scope, place.label)) for place in rivals[:5] if place)
    raise BadInput(
        f"Cannot place the {in_words(named)}: the match is ambiguous. Candidates: {listed}. "
        "Choose with `fusionsplit insert` or `split`, or run `fusionsplit auto`."
    )


def _displaced(
    index: _Index, namesake: Surroundings | None, place: Surroundings, levels: list[list[Any]]
) -> bool:
    """Whether blocks were added or removed, so that `place` took over the surroundings of the namesake."""
    if namesake is None or namesake is place:
        return False
    level = len(levels) - 1
    digest, count, _ = levels[level]
    return namesake.hashes[level] == digest and len(index.twins[level, digest]) != count
