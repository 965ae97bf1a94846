"""The event clock, on a model of a stream: the host queues work, and the GPU does it in order."""

import pytest
import torch

from cachetune.runtime.backends.clock import EventClock

FLUSH_MS = 10


class Stream:
    """Times are milliseconds. The host's moves only when a sample says so, or when the host waits."""

    def __init__(self):
        self.now = 0
        self.busy_until = 0
        self.queued = []
        self.events = []

    def queue(self, name, ms):
        """Gives the time at which the GPU will have done this work."""
        self.queued.append(name)
        self.busy_until = max(self.now, self.busy_until) + ms
        return self.busy_until

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def flushes_per_launch(self):
        attempts = " ".join(self.queued).split("launch")[:-1]
        return [attempt.count("flush") for attempt in attempts]


class Event:
    def __init__(self, stream, enable_timing):
        self.stream = stream
        self.enable_timing = enable_timing
        self.reached_at = None
        stream.events.append(self)

    def record(self, stream=None):
        assert stream in (None, self.stream)
        self.reached_at = self.stream.queue("event", 0)

    def query(self):
        return self.reached_at <= self.stream.now

    def elapsed_time(self, end):
        assert self.enable_timing and end.enable_timing
        assert self.query() and end.query(), "the GPU has not reached both events"
        return end.reached_at - self.reached_at


class Buffer:
    def __init__(self, stream):
        self.stream = stream

    def view(self, dtype):
        return self

    def zero_(self):
        self.stream.queue("flush", FLUSH_MS)


class Sample:
    """A kernel of `ms`. Its launches take the host `delays` in turn, and after those no time."""

    def __init__(self, stream, ms, delays=(), hook_ms=0):
        self.stream = stream
        self.ms = ms
        self.delays = iter(delays)
        self.hook_ms = hook_ms

    def before(self):
        self.stream.queue("before", self.hook_ms)

    def launch(self):
        self.stream.now += next(self.delays, 0)
        self.stream.queue("launch", self.ms)

    def after(self):
        self.stream.queue("after", self.hook_ms)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing=False: Event(stream, enable_timing))
    return stream


@pytest.fixture
def clock(stream):
    return EventClock(Buffer(stream))


def test_the_flush_comes_after_the_preparation_and_before_the_start_event(stream, clock):
    clock.measure([Sample(stream, 1), Sample(stream, 2)])
    assert stream.queued == ["before", "flush", "event", "launch", "event", "after"] * 2


def test_only_the_launch_is_timed(stream, clock):
    assert clock.measure([Sample(stream, 3, hook_ms=100)]) == [3]


def test_each_time_belongs_to_its_sample(stream, clock):
    first = Sample(stream, 3)
    second = Sample(stream, 1)
    third = Sample(stream, 7)
    assert clock.measure([first, second, third, second]) == [3, 1, 7, 1]


def test_a_delay_that_the_flush_hides_needs_no_repeat(stream, clock):
    assert clock.measure([Sample(stream, 3, delays=[FLUSH_MS - 1])]) == [3]
    assert stream.flushes_per_launch() == [1]


def test_a_sample_that_the_gpu_reached_too_early_is_taken_again_behind_more_flushes(stream, clock):
    late = Sample(stream, 3, delays=[2 * FLUSH_MS] * 2)
    assert clock.measure([late, Sample(stream, 5)]) == [3, 5]
    first_try, second_try, next_sample = stream.flushes_per_launch()
    assert second_try > first_try
    assert next_sample == first_try
    steps = [name for name in stream.queued if name not in ("flush", "event")]
    assert steps == ["before", "launch", "after"] * 3


def test_a_launch_that_is_late_twice_gets_later_samples_more_flushes(stream, clock):
    late = Sample(stream, 3, delays=[8 * FLUSH_MS] * 3)
    assert clock.measure([late, Sample(stream, 5)]) == [3, 5]
    first_try, second_try, third_try, next_sample = stream.flushes_per_launch()
    assert first_try < second_try < third_try
    assert next_sample > first_try


def test_a_launch_that_is_always_late_is_given_up_on(stream, clock):
    [ms] = clock.measure([Sample(stream, 3, delays=[1000 * FLUSH_MS] * 100)])
    assert ms > 3
    assert len(stream.flushes_per_launch()) == 3


def test_a_sample_that_may_not_repeat_is_launched_once_however_late(stream, clock):
    clock.measure([Sample(stream, 3, delays=[1000 * FLUSH_MS])], may_repeat=False)
    assert stream.queued.count("launch") == 1


def test_a_sample_that_may_not_repeat_gets_more_flushes_from_the_start(stream, clock):
    assert clock.measure([Sample(stream, 3, delays=[8 * FLUSH_MS])], may_repeat=False) == [3]


def test_events_are_reused_and_give_no_earlier_times(stream, clock):
    for times in ([1, 2, 3], [4, 5], [6, 7, 8, 9]):
        assert clock.measure([Sample(stream, ms) for ms in times]) == times
    assert len(stream.events) == 2 * 4
