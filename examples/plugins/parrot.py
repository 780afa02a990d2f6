"""A model adapter. With `--model parrot/any` it streams the last prompt back."""

from troupe_plugin import Event, Plugin

plugin = Plugin()


@plugin.model("parrot")
def stream(request: Event) -> object:
    prompt = [message for message in request["messages"] if message["source"]["kind"] == "user"][-1]
    words = prompt["content"][0]["text"].split()
    for index, word in enumerate(words):
        request.delta(f" {word}" if index else word)
    return {"usage": {"inputTokens": len(words), "outputTokens": len(words)}}


plugin.run()
