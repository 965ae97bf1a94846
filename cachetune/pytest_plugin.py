"""`pytest --cachetune-dump DIR`. Without that option it adds one fixture, and imports nothing more."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from cachetune.core import CachetuneError


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cachetune")
    meaning = "write the IR of the Triton kernel variants that the tests launch, filed by shape"
    group.addoption("--cachetune-dump", metavar="DIR", help=meaning)
    meaning = "the stages to write, with commas between (default: ttgir)"
    group.addoption("--cachetune-dump-stages", metavar="LIST", default="ttgir", help=meaning)


def pytest_configure(config: pytest.Config) -> None:
    if (directory := config.getoption("cachetune_dump")) is None:
        return
    from cachetune.tools.observe import dump_layout

    leads = not hasattr(config, "workerinput")
    try:
        stages = dump_layout.checked_stages(config.getoption("cachetune_dump_stages").split(","))
        root = dump_layout.prepare(directory, fresh=leads and not config.getoption("collectonly"))
    except (ValueError, CachetuneError) as error:
        raise pytest.UsageError(f"--cachetune-dump: {error}") from None
    config.pluginmanager.register(_Dump(root, stages, leads), "cachetune-dump")


@pytest.fixture
def cachetune_shape() -> Iterator[Callable[[str], None]]:
    """`cachetune_shape("prefill")` files the rest of the test's launches under that label in IR dumps."""
    from cachetune.tools.observe.labels import shape_label

    with contextlib.ExitStack() as stack:
        yield lambda text: stack.enter_context(shape_label(text))


def _parameter_text(value: Any) -> str | None:
    """`None` for a value whose text would differ from run to run, or say nothing."""
    if isinstance(value, (tuple, list)):
        items = [_parameter_text(item) for item in value]
        return "x".join(filter(None, items)) if all(items) else None
    if value is None or isinstance(value, (int, float, str)) or type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return None


def _label_of(item: pytest.Item) -> str:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    texts = {name: _parameter_text(value) for name, value in parameters.items()}
    return ",".join(f"{name}={text}" for name, text in texts.items() if text is not None)


class _Dump:
    """Whichever process runs tests records them. Under xdist the controller lays all records out."""

    def __init__(self, root: Path, stages: tuple[str, ...], leads: bool) -> None:
        self._root, self._stages, self._leads = root, stages, leads
        self._recording: contextlib.ExitStack | None = None
        self._summary: str | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        from cachetune.tools.observe import dumps, labels  # only now have tests set Triton's environment

        if self._recording is None:
            self._recording = contextlib.ExitStack()
            self._recording.enter_context(dumps.recording(self._root, self._stages))
        label = _label_of(item)
        with labels.shape_label(label) if label else contextlib.nullcontext():
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, None]:
        yield
        if self._recording is not None:
            self._recording.close()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        from cachetune.tools.observe import dump_layout

        if self._leads:
            try:
                used = sum(usage.launches > 0 for usage in dump_layout.lay_out(self._root))
                self._summary = f"{used} variant(s) dumped, listed in {self._root / 'index.tsv'}"
            except CachetuneError as error:
                self._summary = str(error)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary is not None:
            terminalreporter.write_line(f"cachetune: {self._summary}")
