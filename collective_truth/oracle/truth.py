"""What every message of one round of one case must hold."""

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.numerics import numerics_class, same_value
from collective_truth.oracle.reductions import Reduction, reduction_class
from collective_truth.oracle.tiles import BLOCK, Array, Message, key_of
from collective_truth.plan.cases import CONJUGATE, Case
from collective_truth.plan.collectives import ALL, Piece, surplus

_FEW_BOOLS = 64


class Truth:
    """`trial` names the seed, arm and trial. `world` is the size of the case's own group."""

    def __init__(self, trial: str, case: Case, world: int, round_number: int = 0) -> None:
        if case.values == "full_range":
            trial = "fixed"  # so that digests can be compared between trials, arms and runs
        self.trial, self.case, self.world, self.round_number = trial, case, world, round_number
        self.elements = elements_of(case.dtype)
        self._name = f"{trial}/{case.id}"
        self._messages: dict[Piece, Message] = {}
        self._reductions: dict[int, Reduction] = {}
        self._sent_shares: dict[tuple[int, int], Array] = {}

    @property
    def rounds(self) -> int:
        """How many rounds it takes for every rank, and both bool values, to show."""
        case = self.case
        if case.op and case.count:
            reduction = self.reduction(ALL if case.row.overwrites else 0)
            return -(-reduction.period // reduction.lanes)
        return 2 if case.dtype == "bool" and 0 < case.count < _FEW_BOOLS else 1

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
        if message is None:
            count = self._reduced_count(piece.destination) if self.case.op else piece.elements
            nbytes = count * self.elements.itemsize
            tile = self._reduced(piece) if self.case.op else self._moved(piece, min(nbytes, BLOCK))
            message = self._messages[piece] = Message(tile, nbytes, self.trial)
        return message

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
