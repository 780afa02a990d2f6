"""A tool, a command and a prompt section, whose state is in the session's log."""

from typing import Annotated

from troupe_plugin import Event, Plugin

NOTE = "plugin/note"

plugin = Plugin()
plugin.record(NOTE)
plugin.section("notes", "When you make a decision that the user should review, record it with take_note.")


@plugin.tool()
def take_note(call: Event, text: Annotated[str, "One sentence."]) -> str:
    """Record a note for the user."""
    call.append(NOTE, text)
    return f"Noted ({len(call.records(NOTE))} so far)."


@plugin.command("notes", "Show the agent's notes")
def show(command: Event) -> str:
    return "\n".join(f"- {note}" for note in command.records(NOTE)) or "No notes yet."


plugin.run()
