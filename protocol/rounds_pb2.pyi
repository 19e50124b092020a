from secure_agg import messages_pb2 as _messages_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("ledger_line", "round", "attempt", "announce", "key_list", "inbox", "survivors", "confirmations", "finish", "notes", "make_key", "apply")
    LEDGER_LINE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_FIELD_NUMBER: _ClassVar[int]
    KEY_LIST_FIELD_NUMBER: _ClassVar[int]
    INBOX_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATIONS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    MAKE_KEY_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    ledger_line: bytes
    round: int
    attempt: int
    announce: Announce
    key_list: _messages_pb2.KeyList
    inbox: _messages_pb2.Inbox
    survivors: _messages_pb2.Survivors
    confirmations: _messages_pb2.Confirmations
    finish: Finish
    notes: Notes
    make_key: Empty
    apply: Apply
    def __init__(self, ledger_line: _Optional[bytes] = ..., round: _Optional[int] = ..., attempt: _Optional[int] = ..., announce: _Optional[_Union[Announce, _Mapping]] = ..., key_list: _Optional[_Union[_messages_pb2.KeyList, _Mapping]] = ..., inbox: _Optional[_Union[_messages_pb2.Inbox, _Mapping]] = ..., survivors: _Optional[_Union[_messages_pb2.Survivors, _Mapping]] = ..., confirmations: _Optional[_Union[_messages_pb2.Confirmations, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., notes: _Optional[_Union[Notes, _Mapping]] = ..., make_key: _Optional[_Union[Empty, _Mapping]] = ..., apply: _Optional[_Union[Apply, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("ledger_lines", "keys", "shares", "upload", "confirmation", "reveal", "closed", "refusal", "note", "shared_key", "snapshot")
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
    def __init__(self, ledger_lines: _Optional[_Iterable[bytes]] = ..., keys: _Optional[_Union[_messages_pb2.Keys, _Mapping]] = ..., shares: _Optional[_Union[_messages_pb2.Shares, _Mapping]] = ..., upload: _Optional[_Union[Empty, _Mapping]] = ..., confirmation: _Optional[_Union[_messages_pb2.Confirmation, _Mapping]] = ..., reveal: _Optional[_Union[_messages_pb2.Reveal, _Mapping]] = ..., closed: _Optional[_Union[Empty, _Mapping]] = ..., refusal: _Optional[str] = ..., note: _Optional[bytes] = ..., shared_key: _Optional[_Union[SharedKey, _Mapping]] = ..., snapshot: _Optional[_Union[Signature, _Mapping]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Announce(_message.Message):
    __slots__ = ("cohort", "briefing")
    COHORT_FIELD_NUMBER: _ClassVar[int]
    BRIEFING_FIELD_NUMBER: _ClassVar[int]
    cohort: _containers.RepeatedScalarFieldContainer[str]
    briefing: Briefing
    def __init__(self, cohort: _Optional[_Iterable[str]] = ..., briefing: _Optional[_Union[Briefing, _Mapping]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("reason", "briefing")
    REASON_FIELD_NUMBER: _ClassVar[int]
    BRIEFING_FIELD_NUMBER: _ClassVar[int]
    reason: str
    briefing: Briefing
    def __init__(self, reason: _Optional[str] = ..., briefing: _Optional[_Union[Briefing, _Mapping]] = ...) -> None: ...

class Briefing(_message.Message):
    __slots__ = ("counted_round", "counted_attempt", "key", "snapshot", "sketch")
    COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    COUNTED_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    counted_round: int
    counted_attempt: int
    key: SealedKey
    snapshot: Signature
    sketch: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, counted_round: _Optional[int] = ..., counted_attempt: _Optional[int] = ..., key: _Optional[_Union[SealedKey, _Mapping]] = ..., snapshot: _Optional[_Union[Signature, _Mapping]] = ..., sketch: _Optional[_Iterable[float]] = ...) -> None: ...

class Notes(_message.Message):
    __slots__ = ("notes",)
    class NotesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NOTES_FIELD_NUMBER: _ClassVar[int]
    notes: _containers.ScalarMap[str, bytes]
    def __init__(self, notes: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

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
