"""Ask a person before any edit inside one directory."""

from pathlib import Path

from troupe_plugin import Event, Plugin, ask

plugin = Plugin()


@plugin.on("tools/pre-execute", tools=["edit", "write"])
def protect(call: Event) -> object:
    cwd, directory = Path(call["agent"]["cwd"]), plugin.config["directory"]
    if (cwd / call["arguments"]["file_path"]).resolve().is_relative_to((cwd / directory).resolve()):
        return ask(f"this changes {directory}/")
    return call.next()


plugin.run()
