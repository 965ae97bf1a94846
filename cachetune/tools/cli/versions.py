"""The options that choose among the versions of a kernel."""

import argparse

from cachetune.store import Store, manage
from cachetune.store.versions import History, Versions


def _text(given: str) -> str:
    if not given.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return given.strip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, name, meaning in (
        ("--source", "DIGEST", "only this source, by the start of its digest in `ls`"),
        ("--triton", "RELEASE", "only what this Triton made, such as 3.6"),
    ):
        meaning += "; may be repeated"
        parser.add_argument(flag, type=_text, action="append", default=[], metavar=name, help=meaning)


def chosen(args: argparse.Namespace, store: Store, *, superseded: bool | None = None) -> Versions:
    """Raises `ValueError` for a source or a release that the store does not have."""
    manage.check_versions(store, args.source, args.triton)
    history = History([] if superseded is None else manage.tunings(store))
    return Versions(args.source, args.triton, superseded, history)
