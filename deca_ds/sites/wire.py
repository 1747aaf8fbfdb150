"""Everything that one site can say to another. A message is JSON, and only `Data` has raw bytes after it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from deca_ds.sites.config import MAX_SITES, Key, Name

#: Of these messages. All sites of a run must have the same.
PROTOCOL = 2

Number = Annotated[int, Field(ge=0, lt=2**63)]
Client = Annotated[int, Field(ge=0, lt=MAX_SITES)]
Shard = Annotated[int, Field(ge=0, lt=2**16)]
#: The epoch, and the count of earlier transfers from the one rank to the other in it. A fetch has epoch -1.
TransferId = tuple[Annotated[int, Field(ge=-1, lt=2**63)], Number]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")


# What every site learns about every other. Each site writes one entry of each kind; newer replaces older.


class Facts(Message):
    """What a site states before training."""

    kind: Literal["facts"] = "facts"
    protocol: Number = PROTOCOL
    name: Name
    shards: Annotated[Shard, Field(ge=1)]
    deadline: float
    neighbours: dict[Key, Name] = Field(max_length=MAX_SITES)
    answers: dict[str, Any] = {}


class Pulse(Message):
    kind: Literal["pulse"] = "pulse"
    #: Rises for as long as the site trains or waits for others, and stands still when it is stuck.
    work: Number


class View(Message):
    """Who trains, on which links, from which step on. A majority decides each one."""

    epoch: Number = 0
    #: The run has begun or begun again; the block's closing average holds; it must be done again; or the visit
    #: goes on.
    outcome: Literal["founded", "closed", "retry", "resumed"] = "founded"
    step: Number = 0
    #: For each block, a name for its agreed weights.
    versions: list[Number] = []
    #: If members are in lockstep within a visit, Adam's steps in it. Its block's version then names its state.
    taken: Number | None = None
    #: The life of each site that may vote on the next view.
    voters: dict[Client, Number] = {}
    members: list[Client] = []
    #: The members that have yet to fetch the newest blocks.
    joining: list[Client] = []
    edges: list[tuple[Client, Client]] = []
    #: See `attendance.Marks`.
    attendance: dict[Name, list[Number]] = {}


class Report(Message):
    """How a member's attempt at a closing average went, or its last sum."""

    epoch: Number
    step: Number
    block: Number
    ok: bool
    closing: bool = True
    #: As in `View`.
    taken: Number | None = None
    #: Neighbours that fell silent or sent something wrong.
    blamed: list[Client] = []


class Standing(Message):
    """What a site holds that, in the view of this epoch, takes no part."""

    epoch: Number
    step: Number
    versions: list[Number]
    #: Whether it has taken that step too, and has only the visit left to close.
    closing: bool = False
    #: In lockstep, a fingerprint of the block that it was visiting.
    state: Number = 0
    #: Whether its blocks are all from one moment of the run.
    whole: bool
    #: Whether it lacks so little that the members should wait for it.
    ready: bool
    #: As its checkpoint has it.
    attendance: dict[Name, list[Number]] = {}


#: A count, then the leader and its life, so that no two leaders have the same.
Ballot = tuple[Number, Client, Number]


class Vote(Message):
    kind: Literal["vote"] = "vote"
    #: Drawn at each start of the site, which forgets its earlier votes.
    life: Number
    view: View = View()
    promised: Ballot = (0, 0, 0)
    accepted: tuple[Ballot, View] | None = None
    links: list[Client] = []
    report: Report | None = None
    standing: Standing | None = None
    #: The last epoch whose weights the site has held.
    settled: Number = 0
    left: bool = False


Entry = Facts | Pulse | Vote


class Note(Message):
    kind: Literal["note"] = "note"
    site: Key
    version: Number
    entry: Entry = Field(discriminator="kind")


class Have(Message):
    """The versions of the notes that the sender holds."""

    kind: Literal["have"] = "have"
    versions: dict[str, Number]


# Between two ranks. The receiver asks for each fragment, so it is sent nothing that it has no room for.


class Want(Message):
    kind: Literal["want"] = "want"
    transfer: TransferId
    stamp: tuple[Number, Number, Number, Number]
    fragments: list[Number] = Field(max_length=256)


class Data(Message):
    kind: Literal["data"] = "data"
    transfer: TransferId
    header: tuple[Number, Number, Number, Number, Number]
    fragment: Number


class Ask(Message):
    """From a rank that waits, about what it waits for."""

    kind: Literal["ask"] = "ask"
    serial: Number
    sending: list[TransferId]
    receiving: list[TransferId]


class Answer(Message):
    kind: Literal["answer"] = "answer"
    serial: Number = 0
    received: list[TransferId] = []
    offered: list[TransferId] = []
    refused: list[TransferId] = []
    #: Transfers of earlier epochs are refused too.
    floor: Number = 0


Content = Want | Data | Ask | Answer


class Parcel(Message):
    kind: Literal["parcel"] = "parcel"
    source: tuple[Client, Shard]
    target: tuple[Client, Shard]
    #: As in `Pulse`, filled in as the parcel leaves its site.
    work: Number = 0
    content: Content = Field(discriminator="kind")


class Working(Message):
    """From a rank to its own site's first."""

    kind: Literal["working"] = "working"


Head = Note | Have | Parcel | Working
_HEAD: TypeAdapter[Head] = TypeAdapter(Annotated[Head, Field(discriminator="kind")])


def parse(head: bytes) -> Head:
    """Raises `ValueError` on anything else."""
    return _HEAD.validate_json(head, strict=True)


def encode(message: Head) -> bytes:
    return message.model_dump_json().encode()
