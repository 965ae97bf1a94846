"""The names and bytes of entries, which are the same in a folder, a bundle and a remote.

    cachetune <SHA-256 of everything after this line>
    <kind> <format>
    <the key's parts, as JSON>
    <the record's other fields, as JSON>
    <a binary's code or its packed stages>

The first two lines keep their shape in every format. That tells a newer entry from a damaged one.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

from cachetune.core import Key, digest_of
from cachetune.core.records import (
    Access,
    Binary,
    Failure,
    FailureKind,
    Incidents,
    Miss,
    TableChoice,
    Trial,
    Tuning,
)

FORMAT = 1
LAYOUT = "v1"
MAX_ENTRY_BYTES = 256 * 2**20
TUNINGS, BINARIES, STAGES, INCIDENTS, MISSES = "tunings", "binaries", "stages", "incidents", "misses"
CHOICES = "choices"


@dataclasses.dataclass(frozen=True)
class Stages:
    """A binary's intermediate stages, as `pack_stages` made them."""

    key: Key
    packed: bytes


Record = Tuning | Binary | Stages | Incidents | Miss | TableChoice


class Damaged(ValueError):
    """The bytes are not the entry that their name promises."""


class NewerFormat(ValueError):
    """The entry is intact, and was written by a later release."""


_CLASSES = {
    TUNINGS: Tuning,
    BINARIES: Binary,
    STAGES: Stages,
    INCIDENTS: Incidents,
    MISSES: Miss,
    CHOICES: TableChoice,
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}
_PAYLOADS = {BINARIES: "code", STAGES: "packed"}
_NESTED = (Access, Failure, Trial)
_CHECKSUM_LINE = len("cachetune \n") + 64
_DANGER = re.compile(
    f'"kind": ?"({"|".join(kind.value for kind in FailureKind if kind.dangerous)})"'.encode()
)


def is_digest(text: str) -> bool:
    return len(text) == 64 and not text.strip("0123456789abcdef")


def kind_of(name: str) -> str:
    return name.partition("/")[0]


@functools.lru_cache(maxsize=1024)
def kernel_id(kernel: str) -> str:
    """Stands for a kernel's name in paths, so that no user's text is ever part of one."""
    return digest_of(kernel)[:32]


def digest_name(kind: str, digest: str) -> str:
    return f"{kind}/{digest[:2]}/{digest}"


def name_for(kind: str, key: Key) -> str:
    """An entry's relative path."""
    if kind == TUNINGS:
        return f"{kind}/{kernel_id(key.kernel)}/{key.family[:32]}/{key.digest}"
    if kind == MISSES:
        return f"{kind}/{kernel_id(key.kernel)}"
    return digest_name(kind, key.digest)


def name_of(record: Record) -> str:
    return name_for(_KINDS[type(record)], record.key)


def is_name(name: str) -> bool:
    """Whether `name_for` could have made this name."""
    pattern = "(tunings/H{32}/H{32}|(binaries|stages|incidents|choices)/H{2})/H{64}|misses/H{32}"
    return re.fullmatch(pattern.replace("H", "[0-9a-f]"), name) is not None


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _NESTED):
        return vars(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _checksum_line(rest: bytes | memoryview) -> bytes:
    return f"cachetune {hashlib.sha256(rest).hexdigest()}\n".encode()


def encode(record: Record) -> bytes:
    """Raises `TypeError` or `ValueError` for a record that an entry cannot hold."""
    kind = _KINDS[type(record)]
    fields = dict(vars(record))
    parts = json.dumps(dict(fields.pop("key").parts), sort_keys=True, separators=(",", ":"))
    payload = fields.pop(_PAYLOADS[kind]) if kind in _PAYLOADS else b""
    body = json.dumps(fields, default=_plain, separators=(",", ":"))
    rest = f"{kind} {FORMAT}\n{parts}\n{body}\n".encode() + payload
    if _CHECKSUM_LINE + len(rest) > MAX_ENTRY_BYTES:
        raise ValueError(f"an entry holds at most {MAX_ENTRY_BYTES >> 20} MiB")
    return _checksum_line(rest) + rest


def _expect(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise Damaged(f"it has a {type(value).__name__} where a {types[0].__name__} belongs")
    return value


def _member(kind: type[enum.Enum], value: Any) -> enum.Enum:
    try:
        return kind(value)
    except ValueError:
        raise Damaged(f"it has an unknown {kind.__name__}") from None


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Checks a JSON value against the type of a record's field, and converts it."""
    container, members = typing.get_origin(kind), typing.get_args(kind)
    if kind == Mapping[str, Any]:
        return lambda value: _expect(value, dict)
    if container is tuple:
        read = _reader(members[0])
        return lambda value: tuple(map(read, _expect(value, list)))
    if container is Mapping:
        read = _reader(members[1])
        return lambda value: {name: read(item) for name, item in _expect(value, dict).items()}
    if type(None) in members:
        [present] = set(members) - {type(None)}
        read = _reader(present)
        return lambda value: None if value is None else read(value)
    if issubclass(kind, enum.Enum):
        return functools.partial(_member, kind)
    if kind in _NESTED:
        return functools.partial(_build, kind)
    allowed = (float, int) if kind is float else (kind,)
    return lambda value: value if type(value) in allowed else _expect(value, *allowed)


@functools.cache
def _readers(cls: type) -> dict[str, Callable[[Any], Any]]:
    """A key and a payload have lines of their own."""
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
    return {name: _reader(kind) for name, kind in kinds.items() if kind not in (Key, bytes)}


def _build(cls: type, fields: Any, **given: Any) -> Any:
    _expect(fields, dict)
    values = {name: read(fields[name]) for name, read in _readers(cls).items() if name in fields}
    try:
        return cls(**values, **given)
    except TypeError:
        raise Damaged(f"a field of its {cls.__name__} is missing") from None


def _json(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise Damaged("it holds no valid JSON") from None


def _version(data: bytes) -> int:
    if data[:_CHECKSUM_LINE] != _checksum_line(memoryview(data)[_CHECKSUM_LINE:]):
        raise Damaged("its checksum does not match")
    version = data[_CHECKSUM_LINE : _CHECKSUM_LINE + 64].partition(b"\n")[0].partition(b" ")[2]
    if not version.isdigit() or int(version) < 1:
        raise Damaged("it names no format")
    return int(version)


def is_newer(data: bytes) -> bool:
    try:
        return _version(data) > FORMAT
    except Damaged:
        return False


def _open(name: str, data: bytes) -> tuple[Key, bytes, bytes]:
    if (version := _version(data)) > FORMAT:
        raise NewerFormat(f"it has format {version}, and this release reads up to {FORMAT}")
    lines, kind = data.split(b"\n", 4), kind_of(name)
    if len(lines) < 5 or not lines[1].startswith(f"{kind} ".encode()):
        raise Damaged("it is another kind of entry")
    key = Key(_reader(Mapping[str, str])(_json(lines[2])))
    if "kernel" not in key.parts or name_for(kind, key) != name:
        raise Damaged("it belongs to another key")
    return key, lines[3], lines[4]


def decode_key(name: str, data: bytes) -> Key:
    """The key alone, which is quicker than `decode`."""
    return _open(name, data)[0]


def mentions_danger(data: bytes) -> bool:
    """True for every entry with a dangerous failure and for few others, without decoding it."""
    return _DANGER.search(data) is not None


def decode(name: str, data: bytes) -> Record:
    """The record of the entry called `name`. Raises `Damaged` or `NewerFormat`, and nothing else."""
    key, body, payload = _open(name, data)
    kind = kind_of(name)
    given = {_PAYLOADS[kind]: payload} if kind in _PAYLOADS else {}
    return _build(_CLASSES[kind], _json(body), key=key, **given)
