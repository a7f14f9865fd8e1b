"""What every message of one round of one case must hold."""

from functools import cached_property

import numpy as np

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.numerics import numerics_class, same_value
from collective_truth.oracle.reductions import Reduction, reduction_class
from collective_truth.oracle.tiles import BLOCK, Array, Message, key_of
from collective_truth.plan.cases import CONJUGATE, Case
from collective_truth.plan.collectives import ALL, Piece, surplus
from collective_truth.plan.placements import shard_of

_FEW_BOOLS = 64


class Truth:
    """`trial` names the seed, arm and trial. `world` is the size of the case's own group."""

    def __init__(self, trial: str, case: Case, world: int, round_number: int = 0, fnuz: bool = False) -> None:
        """`fnuz` says that the library reads float8 in that encoding."""
        if case.values == "full_range":
            trial = "fixed"  # so that digests can be compared between trials, arms and runs
        self.trial, self.case, self.world, self.round_number = trial, case, world, round_number
        self.fnuz = fnuz
        self.elements = elements_of(case.dtype, fnuz and case.depends_on_encoding)
        self._name = f"{trial}/{case.id}"
        self._messages: dict[Piece, Message] = {}
        self._reductions: dict[int, Reduction] = {}
        self._sent_shares: dict[tuple[int, int], Array] = {}

    @property
    def rounds(self) -> int:
        """How many rounds it takes for every rank, and both bool values, to show."""
        case = self.case
        if case.placed:
            return self._whole_tensor.rounds
        if case.op and case.count:
            reduction = self.reduction(0 if case.collective == "reduce_scatter" else ALL)
            return -(-reduction.period // reduction.lanes)
        return 2 if case.dtype == "bool" and 0 < case.count < _FEW_BOOLS else 1

    def is_reduced(self, piece: Piece | None) -> bool:
        """Whether that output is a `reduction`'s."""
        return piece is not None and piece.source == ALL and not self.case.placed

    def reduction(self, destination: int) -> Reduction:
        if destination not in self._reductions:
            case, elements, op = self.case, self.elements, str(self.case.op)
            kind = (
                numerics_class(elements, case.values, op) if case.values else reduction_class(elements, op, self.world)
            )
            lanes = min(self._reduced_count(destination) * elements.itemsize, BLOCK) // elements.lane.itemsize
            name = f"{self._name}/{self.round_number}/{destination}"
            first_turn = self._first_turn() + self.round_number * lanes
            made = self._reductions[destination] = kind(elements, op, self.world, lanes, name, first_turn)
            if case.layout == CONJUGATE and not made.leniency:
                # Conjugating before the sum, or after it, gives zeros of opposite signs.
                made.leniency = lambda got, expected, places: same_value(got, expected)
        return self._reductions[destination]

    def _reduced_count(self, destination: int) -> int:
        return self.case.count + (surplus(destination) if self.case.row.form == "uneven" else 0)

    def _first_turn(self) -> int:
        """It follows from the seed and moves on by one with each trial, so that every rank decides every position."""
        arm, _, number = self.trial.rpartition("/")
        return key_of(f"{arm}/{self.case.id}") + int(number) if number.isdecimal() else key_of(self._name)

    def message(self, piece: Piece) -> Message:
        message = self._messages.get(piece)
        if message is None and self.case.placed:
            message = self._messages[piece] = self._shard(piece)
        if message is None:
            count = self._reduced_count(piece.destination) if self.case.op else piece.elements
            nbytes = count * self.elements.itemsize
            tile = self._reduced(piece) if self.case.op else self._moved(piece, min(nbytes, BLOCK))
            message = self._messages[piece] = Message(tile, nbytes, self.trial)
        return message

    def of(self, case: Case, world: int) -> "Truth":
        """Another call's, from the same seed."""
        return Truth(f"{self.case.id}/{self.trial}", case, world, self.round_number, self.fnuz)

    @cached_property
    def _whole_tensor(self) -> "Truth":
        """Of a redistribution: as if its partial shares were all-reduced whole."""
        case = self.case
        shares = shard_of(str(case.placed), case.count, case.columns, 0, self.world).shares
        return self.of(Case("all_reduce", case.dtype, case.elements, case.op), shares)

    def _shard(self, piece: Piece) -> Message:
        case, is_output = self.case, piece.source == ALL
        placement, rank = (case.to, piece.destination) if is_output else (case.placed, piece.source)
        shard = shard_of(str(placement), case.count, case.columns, rank, self.world)
        whole = self._whole_tensor.message(Piece(ALL if is_output and case.op else shard.share, ALL, case.elements))
        matrix = np.frombuffer(whole.read(0, whole.nbytes), self.elements.bits).reshape(case.count, case.columns)
        return Message(matrix[shard.rows.start : shard.rows.stop, shard.columns.start : shard.columns.stop].tobytes())

    def _reduced(self, piece: Piece) -> bytes:
        reduction, sent = self.reduction(piece.destination), self._sent_shares
        if piece.source != ALL:
            share = sent[piece.source, piece.destination] = reduction.share(piece.source)
            return self.elements.encode(reduction.scaled(share))
        shares = (
            sent[rank, piece.destination] if (rank, piece.destination) in sent else reduction.share(rank)
            for rank in range(self.world)
        )
        return self.elements.encode(reduction.scaled(reduction.finish(reduction.combined(shares))))

    def _moved(self, piece: Piece, nbytes: int) -> bytes:
        name, elements = f"{self._name}/{piece.source}/{piece.destination}", self.elements
        if elements.kind == "bool":
            # Each odd round is the opposite of the one before, so that even one element shows both values.
            tile = elements.payload(f"{name}/{self.round_number // 2}", nbytes)
            return elements.poison(tile) if self.round_number % 2 else tile
        make = elements.edge_payload if self.case.values else elements.payload
        return make(f"{name}/{self.round_number}", nbytes)
