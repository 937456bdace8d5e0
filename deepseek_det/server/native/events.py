"""A /generate stream's events as text. Most differ from the one before in three places."""

from dataclasses import dataclass

from ...client.streams import GenerateEvents
from ...generation.request_output import RequestOutput, Sent
from ..json_writer import HOLE, around_holes, quoted
from ..replies import frame


@dataclass(slots=True)
class _Form:
    """An answer's event, around its text, its ids and their count."""

    holds_for: tuple[int, int, str]
    parts: list[str]
    # Of a cumulative stream: what is already written as JSON, and how much that is.
    text: str = ""
    ids: str = ""
    characters: int = 0
    tokens: int = 0


class GenerateFrames(GenerateEvents):
    def __init__(self, is_incremental: bool, is_list: bool) -> None:
        super().__init__(is_incremental, is_list)
        self._forms: dict[int, _Form] = {}

    def frame(self, output: RequestOutput) -> str:
        """The frame of `event(output)`, for an unfinished output."""
        if output.request.params.return_logprob or output.spans_versions:
            return frame(self.event(output))
        delta = output.last_delta
        holds_for = (delta.cached_tokens, delta.retractions, output.weight_version)
        form = self._forms.get(output.index)
        if form is None or form.holds_for != holds_for:
            event = self.event(output)
            holes = {key: HOLE for key in ("text", "output_ids") if key in event}
            meta = event["meta_info"] | {"completion_tokens": HOLE}
            parts = around_holes(event | holes | {"meta_info": meta})
            self._forms[output.index] = _Form(holds_for, parts)
            return frame(event)
        text = output.text
        count = len(output.token_ids)
        if self.is_incremental:
            tokens, characters = self._sent[output.index]
            self._sent[output.index] = Sent(count, len(text))
            shown = quoted(text[characters:])
            ids = str(output.token_ids[tokens:]).replace(" ", "")  # quicker than `to_json`
        else:
            form.text += quoted(text[form.characters :])[1:-1]
            for token in output.token_ids[form.tokens :]:
                form.ids += f",{token}" if form.ids else str(token)
            form.characters = len(text)
            form.tokens = count
            shown = f'"{form.text}"'
            ids = f"[{form.ids}]"
        parts = form.parts
        if len(parts) == 3:  # without a tokenizer, there is no text
            return f"data: {parts[0]}{ids}{parts[1]}{count}{parts[2]}\n\n"
        return f"data: {parts[0]}{shown}{parts[1]}{ids}{parts[2]}{count}{parts[3]}\n\n"
