from secure_agg import messages_pb2 as _messages_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("ledger_line", "round", "attempt", "open", "key_list", "announce", "survivors", "confirmations", "make_key", "apply", "train", "catch_up", "finish", "ahead")
    LEDGER_LINE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    KEY_LIST_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATIONS_FIELD_NUMBER: _ClassVar[int]
    MAKE_KEY_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    ledger_line: bytes
    round: int
    attempt: int
    open: Open
    key_list: _messages_pb2.KeyList
    announce: Announce
    survivors: _messages_pb2.Survivors
    confirmations: _messages_pb2.Confirmations
    make_key: Empty
    apply: Apply
    train: Briefing
    catch_up: Empty
    finish: Finish
    ahead: bytes
    def __init__(self, ledger_line: _Optional[bytes] = ..., round: _Optional[int] = ..., attempt: _Optional[int] = ..., open: _Optional[_Union[Open, _Mapping]] = ..., key_list: _Optional[_Union[_messages_pb2.KeyList, _Mapping]] = ..., announce: _Optional[_Union[Announce, _Mapping]] = ..., survivors: _Optional[_Union[_messages_pb2.Survivors, _Mapping]] = ..., confirmations: _Optional[_Union[_messages_pb2.Confirmations, _Mapping]] = ..., make_key: _Optional[_Union[Empty, _Mapping]] = ..., apply: _Optional[_Union[Apply, _Mapping]] = ..., train: _Optional[_Union[Briefing, _Mapping]] = ..., catch_up: _Optional[_Union[Empty, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., ahead: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("ledger_lines", "keys", "shares", "upload", "confirmation", "reveal", "closed", "refusal", "note", "shared_key", "snapshot", "trained", "caught_up", "ahead")
    LEDGER_LINES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    REVEAL_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    SHARED_KEY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    ledger_lines: _containers.RepeatedScalarFieldContainer[bytes]
    keys: _messages_pb2.Keys
    shares: _messages_pb2.Shares
    upload: Empty
    confirmation: _messages_pb2.Confirmation
    reveal: _messages_pb2.Reveal
    closed: Empty
    refusal: str
    note: bytes
    shared_key: SharedKey
    snapshot: Signature
    trained: Empty
    caught_up: Empty
    ahead: bytes
    def __init__(self, ledger_lines: _Optional[_Iterable[bytes]] = ..., keys: _Optional[_Union[_messages_pb2.Keys, _Mapping]] = ..., shares: _Optional[_Union[_messages_pb2.Shares, _Mapping]] = ..., upload: _Optional[_Union[Empty, _Mapping]] = ..., confirmation: _Optional[_Union[_messages_pb2.Confirmation, _Mapping]] = ..., reveal: _Optional[_Union[_messages_pb2.Reveal, _Mapping]] = ..., closed: _Optional[_Union[Empty, _Mapping]] = ..., refusal: _Optional[str] = ..., note: _Optional[bytes] = ..., shared_key: _Optional[_Union[SharedKey, _Mapping]] = ..., snapshot: _Optional[_Union[Signature, _Mapping]] = ..., trained: _Optional[_Union[Empty, _Mapping]] = ..., caught_up: _Optional[_Union[Empty, _Mapping]] = ..., ahead: _Optional[bytes] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Open(_message.Message):
    __slots__ = ("cohort", "sketch")
    COHORT_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    cohort: _containers.RepeatedScalarFieldContainer[str]
    sketch: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, cohort: _Optional[_Iterable[str]] = ..., sketch: _Optional[_Iterable[float]] = ...) -> None: ...

class Announce(_message.Message):
    __slots__ = ("briefing", "inbox", "notes")
    class NotesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    BRIEFING_FIELD_NUMBER: _ClassVar[int]
    INBOX_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    briefing: Briefing
    inbox: _messages_pb2.Inbox
    notes: _containers.ScalarMap[str, bytes]
    def __init__(self, briefing: _Optional[_Union[Briefing, _Mapping]] = ..., inbox: _Optional[_Union[_messages_pb2.Inbox, _Mapping]] = ..., notes: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("reason", "briefing")
    REASON_FIELD_NUMBER: _ClassVar[int]
    BRIEFING_FIELD_NUMBER: _ClassVar[int]
    reason: str
    briefing: Briefing
    def __init__(self, reason: _Optional[str] = ..., briefing: _Optional[_Union[Briefing, _Mapping]] = ...) -> None: ...

class Briefing(_message.Message):
    __slots__ = ("counted_round", "counted_attempt", "key", "snapshot", "sketch", "ancestry")
    COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    COUNTED_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    ANCESTRY_FIELD_NUMBER: _ClassVar[int]
    counted_round: int
    counted_attempt: int
    key: SealedKey
    snapshot: Signature
    sketch: _containers.RepeatedScalarFieldContainer[float]
    ancestry: Ancestry
    def __init__(self, counted_round: _Optional[int] = ..., counted_attempt: _Optional[int] = ..., key: _Optional[_Union[SealedKey, _Mapping]] = ..., snapshot: _Optional[_Union[Signature, _Mapping]] = ..., sketch: _Optional[_Iterable[float]] = ..., ancestry: _Optional[_Union[Ancestry, _Mapping]] = ...) -> None: ...

class Ancestry(_message.Message):
    __slots__ = ("start", "states", "uploads")
    class UploadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    start: bytes
    states: _containers.RepeatedScalarFieldContainer[bytes]
    uploads: _containers.ScalarMap[str, bytes]
    def __init__(self, start: _Optional[bytes] = ..., states: _Optional[_Iterable[bytes]] = ..., uploads: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Apply(_message.Message):
    __slots__ = ("spend_lines",)
    class SpendLinesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SPEND_LINES_FIELD_NUMBER: _ClassVar[int]
    spend_lines: _containers.ScalarMap[str, bytes]
    def __init__(self, spend_lines: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class SharedKey(_message.Message):
    __slots__ = ("sealed", "snapshot")
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SealedKey
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SealedKey, _Mapping]] = ...) -> None: ...
    SEALED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    sealed: _containers.MessageMap[str, SealedKey]
    snapshot: Signature
    def __init__(self, sealed: _Optional[_Mapping[str, SealedKey]] = ..., snapshot: _Optional[_Union[Signature, _Mapping]] = ...) -> None: ...

class SealedKey(_message.Message):
    __slots__ = ("box", "signature")
    BOX_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    box: bytes
    signature: bytes
    def __init__(self, box: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Signature(_message.Message):
    __slots__ = ("site", "signature", "next")
    SITE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    site: str
    signature: bytes
    next: Shape
    def __init__(self, site: _Optional[str] = ..., signature: _Optional[bytes] = ..., next: _Optional[_Union[Shape, _Mapping]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("size", "share")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    size: int
    share: float
    def __init__(self, size: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class Journal(_message.Message):
    __slots__ = ("protocol", "round", "attempt", "cohort", "chances", "steps", "dropped", "bytes_up", "bytes_down")
    class DroppedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    CHANCES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    BYTES_UP_FIELD_NUMBER: _ClassVar[int]
    BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    round: int
    attempt: int
    cohort: _containers.RepeatedScalarFieldContainer[str]
    chances: _containers.RepeatedScalarFieldContainer[float]
    steps: _containers.RepeatedCompositeFieldContainer[Answers]
    dropped: _containers.ScalarMap[str, str]
    bytes_up: int
    bytes_down: int
    def __init__(self, protocol: _Optional[int] = ..., round: _Optional[int] = ..., attempt: _Optional[int] = ..., cohort: _Optional[_Iterable[str]] = ..., chances: _Optional[_Iterable[float]] = ..., steps: _Optional[_Iterable[_Union[Answers, _Mapping]]] = ..., dropped: _Optional[_Mapping[str, str]] = ..., bytes_up: _Optional[int] = ..., bytes_down: _Optional[int] = ...) -> None: ...

class Answers(_message.Message):
    __slots__ = ("replies",)
    class RepliesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Reply
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Reply, _Mapping]] = ...) -> None: ...
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.MessageMap[str, Reply]
    def __init__(self, replies: _Optional[_Mapping[str, Reply]] = ...) -> None: ...
