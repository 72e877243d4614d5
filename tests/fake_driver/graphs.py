"""Graphs: the work that a stream was given while it was capturing, to be queued again and again."""

import threading
from dataclasses import dataclass, field

from tests.fake_driver.errors import Failure, Misuse, Status


@dataclass
class Graph:
    device: int
    nodes: list = field(default_factory=list)  # each one's name, touches and action
    thread: int = field(default_factory=threading.get_ident)
    invalidated: bool = False

    def forbid(self, what):
        self.invalidated = True
        raise Misuse(f"{what} during a capture")


class Executable(Graph):
    pass


class Graphs:
    def __init__(self, machine):
        self._machine = machine
        self.launch_count = 0

    def begin(self, stream):
        if stream.kind == "null" or stream.capture:
            raise Misuse("a capture begins on the null stream, or within another")
        stream.capture = Graph(stream.device)

    def end(self, stream):
        graph, stream.capture = stream.capture, None
        if graph is None:
            raise Failure(Status.ILLEGAL_STATE)
        if graph.invalidated:
            raise Failure(Status.CAPTURE_INVALIDATED)
        return self._machine.add(graph)

    def instantiate(self, handle):
        graph = self._machine.get(handle, Graph)
        if graph.device != self._machine.runtime_device():
            raise Misuse("a graph is instantiated with another device selected")
        return self._machine.add(Executable(graph.device, list(graph.nodes)))

    def launch(self, handle, stream):
        graph = self._machine.get(handle, Executable)
        if graph.device != stream.device:
            raise Misuse(f"a graph of device {graph.device} is used on device {stream.device}")
        for _, touches, _ in graph.nodes:
            for touch in touches:
                self._machine.memory.check(touch.start, touch.end, graph.device)
        for node in graph.nodes:
            self._machine.queue.submit(stream, *node)
        self.launch_count += 1

    def forbid_on_this_thread(self, what):
        """For calls that only a relaxed capture survives, and that no graph would repeat."""
        for stream in self._machine.queue.streams:
            if stream.capture and stream.capture.thread == threading.get_ident():
                stream.capture.forbid(what)
