"""Splits a chat answer's `<think>` part from the rest."""

OPEN = "<think>"
CLOSE = "</think>"


def starts_in_reasoning(parser: str, prompt: str, continued: bool) -> bool:
    """Templates may write the opening tag, or both tags, themselves.

    R1 always reasons, and may leave the first out.
    """
    if continued:
        return prompt.rfind(OPEN) > prompt.rfind(CLOSE)
    return prompt.rstrip().endswith(OPEN) or (
        parser == "deepseek-r1" and not prompt.rstrip().endswith(CLOSE)
    )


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
