"""Write a troupe plugin in Python: decorate functions, then call `Plugin.run`.

It needs Python 3.10 and no packages. Handlers run on threads, so they may overlap; notices are
handled one at a time, in order. docs/plugins.md has the guide and the protocol.
"""

from __future__ import annotations

import inspect
import itertools
import json
import os
import sys
import threading
import traceback
import types
import typing
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

__all__ = ["Error", "Event", "Plugin", "allow", "ask", "deny"]

Json = dict[str, Any]
Delivery = Literal["inject", "steer", "followup"]
Handler = TypeVar("Handler", bound=Callable[..., Any])

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Error(Exception):
    """A failure that is no bug: raise it to fail a call. The host's refusals arrive as one too."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def allow() -> Json:
    """For `tools/pre-execute`: let the call run, without asking later listeners."""
    return {"kind": "allow"}


def deny(reason: str) -> Json:
    """For `tools/pre-execute`: refuse the call, and tell the model why."""
    return {"kind": "deny", "reason": reason}


def ask(reason: str) -> Json:
    """For `tools/pre-execute`: let the call run only if a person approves."""
    return {"kind": "ask", "reason": reason}


class Event(Json):
    """The data of an event, call, command or model request, with methods that act on its agent."""

    def __init__(self, plugin: Plugin, request: int, data: Json) -> None:
        super().__init__(data)
        self._plugin = plugin
        self._request = request
        self.cancelled = threading.Event()
        """Set once nobody waits for the answer. The handler must still return."""

    def next(self, changes: Any = None) -> Any:
        """In a waterfall: run the later listeners and the built-in behaviour, and give their result."""
        return self._call("next", changes=changes)

    def execute(self, tool: str, **arguments: Any) -> Any:
        """In a tool: run another one as the same agent, under its policy. Gives `{text, error, meta}`."""
        return self._call("tools/execute", name=tool, arguments=arguments)

    def delta(self, text: str) -> None:
        """In a model: stream a piece of the reply."""
        self._plugin._send({"method": "model/delta", "params": {"request": self._request, "text": text}})

    def append(self, kind: str, data: Any) -> None:
        """Add an event of a declared type to the agent's log."""
        self._call("session/append", type=kind, data=data)

    def records(self, kind: str) -> list[Any]:
        """The data of the agent's log events of a declared type, oldest first."""
        return list(self._call("session/records", type=kind))

    def send(self, text: str, delivery: Delivery = "inject") -> None:
        """Send the agent a message."""
        self._call("agent/send", text=text, delivery=delivery)

    def _call(self, method: str, **params: Any) -> Any:
        return self._plugin.call(method, request=self._request, **params)


class Plugin:
    """Collects what the plugin offers. Making one connects to troupe, so `config` is there at once."""

    def __init__(self) -> None:
        # The protocol gets descriptors of its own, so that `print` and child processes cannot disturb it.
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._hello = json.loads(self._input.readline())
        self.config: Json = self._hello["params"]["config"]
        """The `config` of the plugin's row."""
        kinds = ("tools", "sections", "commands", "records", "models", "listeners")
        self._manifest: dict[str, list[Any]] = {kind: [] for kind in kinds}
        self._handlers: dict[tuple[str, Any], Callable[[Event], Any]] = {}
        self._open: dict[int, Event] = {}
        self._waiting: dict[int, Future[Any]] = {}
        self._ids = itertools.count(1)
        self._writing = threading.Lock()

    def tool(
        self,
        effects: Literal["none", "repeatable", "once"] = "once",
        parallel: bool = False,
        timeout_ms: int | None = None,
    ) -> Callable[[Handler], Handler]:
        """Offer a function as a tool. Its docstring and annotations tell the model how to call it.

        A parameter of type `Event` receives the call itself.
        """

        def register(function: Handler) -> Handler:
            hints = typing.get_type_hints(function, include_extras=True)
            parameters = inspect.signature(function).parameters
            own = [name for name in parameters if hints.get(name) is not Event]
            schema = {
                "type": "object",
                "properties": {name: _schema(hints.get(name)) for name in own},
                "required": [name for name in own if parameters[name].default is inspect.Parameter.empty],
                "additionalProperties": False,
            }
            entry = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": schema}
            self._manifest["tools"].append(entry | {"effects": effects, "parallel": parallel, "timeoutMs": timeout_ms})
            self._handlers["tool/call", function.__name__] = lambda call: function(
                **call["arguments"], **{name: call for name in parameters if name not in own}
            )
            return function

        return register

    def on(
        self,
        event: str,
        tools: Sequence[str] | None = None,
        types: Sequence[str] | None = None,
        timeout_ms: int | None = None,
        optional: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Listen to an event, perhaps only for some `tools` or log event `types`. `None` passes it on.

        While the listener fails or the plugin is down, the event fails too, unless the listener is `optional`.
        """
        index = len(self._manifest["listeners"])
        spec = {"event": event, "tools": tools, "types": types, "timeoutMs": timeout_ms, "optional": optional}
        return self._declare("listeners", spec, ("event", index))

    def command(self, name: str, description: str = "") -> Callable[[Handler], Handler]:
        """Offer `/name`. The handler finds the rest of the line under `text`, and returns what to show."""
        return self._declare("commands", {"name": name, "description": description}, ("command/run", name))

    def model(self, provider: str) -> Callable[[Handler], Handler]:
        """Serve the models `provider/...`. The handler returns text, or `{text, toolCalls, usage}`."""
        return self._declare("models", provider, ("model/stream", provider))

    def section(self, name: str, text: str, order: int | None = None) -> None:
        """Add to the system prompt."""
        self._manifest["sections"].append({"name": name, "text": text, "order": order})

    def record(self, kind: str) -> None:
        """Declare a type of log event, which starts with `plugin/`."""
        self._manifest["records"].append(kind)

    def call(self, method: str, **params: Any) -> Any:
        """Ask something of troupe, from any thread, and wait for the answer."""
        number = next(self._ids)
        answer = self._waiting[number] = Future()
        self._send({"id": number, "method": method, "params": params})
        return answer.result()

    def run(self) -> None:
        """Serve until troupe hangs up, and then end the process."""
        self._send({"id": self._hello["id"], "result": self._manifest})
        # A handler that waits in `next` keeps its thread, so the pool must not run out.
        requests = ThreadPoolExecutor(50_000)
        notices = ThreadPoolExecutor(1)
        for line in self._input:
            message = json.loads(line)
            method, params = message.get("method"), message.get("params")
            if method is None:
                answer = self._waiting.pop(message["id"])
                if "error" in message:
                    answer.set_exception(Error(message["error"]["message"]))
                else:
                    answer.set_result(message["result"])
            elif "id" in message:
                event = self._open[message["id"]] = Event(self, message["id"], params.get("data", params))
                key = params.get("listener", params.get("name") or params.get("config", {}).get("provider"))
                pool = notices if params.get("mode") == "emit" else requests
                pool.submit(self._answer, message["id"], self._handlers[method, key], event)
            elif method == "cancel" and (cancelled := self._open.get(params["request"])) is not None:
                cancelled.cancelled.set()
        os._exit(0)

    def _declare(self, kind: str, entry: Any, key: tuple[str, Any]) -> Callable[[Handler], Handler]:
        self._manifest[kind].append(entry)

        def register(function: Handler) -> Handler:
            self._handlers[key] = function
            return function

        return register

    def _answer(self, request: int, handler: Callable[[Event], Any], event: Event) -> None:
        try:
            self._send({"id": request, "result": handler(event)})
        except BaseException as error:  # noqa: BLE001 - every request gets an answer
            if not isinstance(error, Error):
                traceback.print_exc()
            message, code = (str(error), error.code) if isinstance(error, Error) else (repr(error), None)
            self._send({"id": request, "error": {"code": -32000, "message": message, "data": {"code": code}}})
        finally:
            del self._open[request]

    def _send(self, message: Json) -> None:
        line = json.dumps({"jsonrpc": "2.0"} | message, ensure_ascii=False, allow_nan=False)
        with self._writing:
            self._output.write(line.encode(errors="replace") + b"\n")
            self._output.flush()


def _schema(hint: Any) -> Json:
    """The JSON Schema of an annotation. `Annotated[int, "text"]` adds a description."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _schema(arguments[0]) | {"description": str(arguments[1])}
    if origin is Literal:
        return _schema(type(arguments[0])) | {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        choices = [_schema(choice) for choice in arguments if choice is not type(None)]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if origin is list:
        return {"type": "array", "items": _schema(arguments[0])}
    kind = _TYPES.get(origin or hint)
    return {"type": kind} if kind else {}
