"""The texts that the checker and the demo ask about."""

from itertools import count

SHORT = "Tell me about Richard Feynman: "

_WEATHER = (
    "Fog lay on the water until noon",
    "A dry wind came down from the hills",
    "It rained without a pause",
    "The morning was clear and very cold",
    "Thunder circled the bay and never broke",
)
_PEOPLE = (
    "the harbour pilot",
    "an apprentice",
    "the keeper's sister",
    "a surveyor",
    "two divers",
    "the cook",
    "I",
)
_WORK = (
    "counted {} steps between the jetty and the lamp room",
    "measured {} litres of oil, which is less than the ledger says",
    "timed {} turns of the lens against the kitchen clock",
    "found {} terns nesting behind the signal mast",
    "copied {} soundings onto the new chart",
    "traded {} jars of plums for a coil of rope",
)
_REMARKS = (
    "Nobody could agree on why.",
    "We shall check it again tomorrow.",
    "The tide was later than the table promised.",
    "A ship passed far out and did not answer our flag.",
    "Is that more than last winter?",
    "The inspector will want it in writing.",
    "After supper we mended the east shutter.",
    "It came out the same the second time.",
    "Someone has moved the barometer.",
    "The mail boat brought newspapers, all of them a month old.",
    "Nothing else happened.",
)


def long_text(characters: int) -> str:
    """Return the start of an endless logbook.

    The lists' lengths share no factor, so its entries hardly repeat.
    """
    text = "A logbook, kept at the lighthouse on Gannet Rock.\n\n"
    days = count(1)
    while len(text) < characters:
        day = next(days)
        weather, person, work, remark = (
            words[day % len(words)] for words in (_WEATHER, _PEOPLE, _WORK, _REMARKS)
        )
        text += f"Day {day}. {weather}, and {person} {work.format(day * 37 % 211 + 2)}. {remark}\n"
    return text[:characters]


# Sampling settings that send a draw down different paths.
SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 1.0},
    "top-k": {"temperature": 0.8, "top_k": 20},
    "top-p": {"temperature": 1.2, "top_p": 0.9},
    "penalties": {"temperature": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.25},
    "greedy with a penalty": {"temperature": 0.0, "repetition_penalty": 1.2},
    "min-p": {"temperature": 0.7, "min_p": 0.05},
    "all filters": {"temperature": 1.0, "top_k": 50, "top_p": 0.95, "min_p": 0.01},
}
