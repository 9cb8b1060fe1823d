"""Reading records, whichever format they came in."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from captioner.data.caption_files.cells import EntryError
from captioner.data.caption_files.choosing import choose_roles
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.columns import Column, Record, Roles, columns_of

Chooser = Callable[[list[Column], Collector], Roles]


def each_record(
    records: Iterable[tuple[object, object]],
    kind: str,
    into: Collector,
    use: Callable[[Record], object],
) -> None:
    """`records` come with their numbers or names, which a fault's message gives after `kind`."""
    for place, record in records:
        try:
            if not isinstance(record, dict):
                raise EntryError(f"expected an object, found {reprlib.repr(record)}")
            use(record)
        except KeyError as error:
            raise EntryError(f"it has no {error}").at(into.path, f"{kind} {place}") from error
        except EntryError as error:
            raise error.at(into.path, f"{kind} {place}") from error


def read_records(
    records: Sequence[tuple[object, object]],
    kind: str,
    into: Collector,
    choose: Chooser = choose_roles,
) -> None:
    """Records that have the same keys are read alike, since files get joined end to end."""
    alike: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    each_record(records, kind, into, lambda record: alike[tuple(record)].append(record))
    roles: dict[tuple[str, ...], Roles] = {}
    beside: dict[tuple[str, ...], set[str]] = defaultdict(set)

    def collect(record: Record) -> None:
        if (keys := tuple(record)) not in roles:
            if not (columns := columns_of(alike[keys])):
                raise EntryError("it is empty")
            roles[keys] = choose(columns, into)
            roles[keys].announce(into)
            _check_same_choice(keys, roles[keys], beside)
        roles[keys].collect(record, into)

    each_record(records, kind, into, collect)


def _check_same_choice(
    keys: tuple[str, ...], roles: Roles, beside: dict[tuple[str, ...], set[str]]
) -> None:
    """Where one record lacks its caption, its title must not stand in.

    `beside` has each choice of image and caption so far, with the keys of the records that made it.
    """
    image = roles.name or roles.image_id
    ours = tuple(str(column.keys[0]) for column in (image, roles.captions[0]) if column)
    for theirs, other_keys in beside.items():
        for here, there in zip(ours, theirs, strict=True):
            if here != there and (here in other_keys or there in keys):
                raise EntryError(
                    f"it would be read by {here!r}, and earlier entries by {there!r}; "
                    "give every entry the same keys"
                )
    beside[ours].update(keys)
