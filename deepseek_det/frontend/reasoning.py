"""Splits a chat answer's `<think>` part from the rest."""

OPEN = "<think>"
CLOSE = "</think>"


def split_reasoning(text: str, inside: bool, final: bool) -> tuple[str, str]:
    """The reasoning and the content so far.

    Both only grow as `text` does, since half a tag is held back.
    """
    opening = text.lstrip()
    if opening.startswith(OPEN):
        text = opening[len(OPEN) :]
    elif not final and OPEN.startswith(opening):
        return "", ""
    elif not inside:
        return "", text
    reasoning, closed, content = text.partition(CLOSE)
    if (
        not closed
        and not final
        and (cut := text.rfind("<", -len(CLOSE))) >= 0
        and CLOSE.startswith(text[cut:])
    ):
        return text[:cut], ""
    return reasoning, content
