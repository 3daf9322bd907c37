"""Short ways to write messages, and to read a pair back as text."""

from odpo_kit.records._groups import own

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather_in",
            "description": "Today's forecast.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather_in", "arguments": {"city": "OSLO"}}}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(content=""):
    return assistant(content, tool_calls=[CALL])


def tool(text):
    return {"role": "tool", "content": text, "name": "weather_in", "tool_call_id": CALL["id"]}


def decode(session, ids):
    return session._loop.loader.encoder.decode(ids)


def first_pair(session):
    """The next pair's prompt, and the trained text of each answer."""
    pair = session.next_pairs()._batch.groups[0]
    answers = [own(completion.ids, completion.mask) for completion in pair.completions]
    return [decode(session, ids) for ids in (pair.prompt.ids, *answers)]


def first_prompt(session):
    """The text that the next completion is sampled after."""
    return decode(session, session.sample()._batch.groups[0].prompt.ids)
