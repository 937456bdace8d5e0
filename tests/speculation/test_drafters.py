"""No bit depends on a drafter, so only these tests show that each guesses as it should."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from deepseek_det.speculation.ngram import continuation

from ..engine.driver import Bench, run
from ..helpers import make_request, random_prompt, relative_error
from ..models.reference import plain_tensors, reference_model
from .drafters import set_lengths, watch_drafts
from .v4_references import ReferenceV4Mtp


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("a", ""),
        ("abcb", ""),  # one token is no match
        ("abcdefghijab", "cdefgh"),
        ("xabQ yabR zxab", "Q yabR zx"),  # the longest match
        ("abQ abR.ab", "R.abR."),  # the latest
        ("aaa", "aaaaaa"),
    ],
)
def test_ngram_drafts_continue_an_earlier_match(tokens, expected):
    assert continuation(np.frombuffer(tokens.encode(), np.uint8), 9).tobytes().decode() == expected


class ReferenceMtp:
    """DeepSeek's prediction module in float64: transformers' layer, behind the report's input."""

    def __init__(self, folder, scratch):
        config = json.loads((folder / "config.json").read_text())
        config.pop("quantization_config", None)
        tensors = plain_tensors(folder)
        prefix = f"model.layers.{config['num_hidden_layers']}."
        own = {name[len(prefix) :]: tensors.pop(name) for name in list(tensors) if prefix in name}
        self.eps = config["rms_norm_eps"]
        self.enorm = own.pop("enorm.weight").double()
        self.hnorm = own.pop("hnorm.weight").double()
        self.projection = own.pop("eh_proj.weight").double()
        layer = {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        layer["model.norm.weight"] = own.pop("shared_head.norm.weight")
        layer |= {f"model.layers.0.{name}": tensor for name, tensor in own.items()}

        def model(weights, **changes):
            save_file(weights, scratch / "model.safetensors")
            (scratch / "config.json").write_text(json.dumps(config | changes))
            return reference_model(scratch).double()

        self.served = model(tensors)
        self.layer = model(layer, num_hidden_layers=1, first_k_dense_replace=0)

    def norm(self, x, weight):
        return F.rms_norm(x, weight.shape, weight, self.eps)

    @torch.no_grad()
    def chain(self, tokens, length):
        """The logits of each greedy draft behind the tokens."""
        tokens = list(tokens)
        hidden = self.served.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for _ in range(length):
            embedded = self.layer.model.embed_tokens(torch.tensor(tokens[1:]))
            joined = torch.cat([self.norm(embedded, self.enorm), self.norm(hidden, self.hnorm)], 1)
            out = self.layer.model(inputs_embeds=F.linear(joined, self.projection)[None])
            hidden = torch.cat([hidden, out.last_hidden_state[0, -1:]])
            logits = self.layer.lm_head(hidden[-1])
            tokens.append(int(logits.argmax()))
            yield logits


@pytest.mark.parametrize("name", ["v3-fp8", "v32", "v4"])
def test_the_mtp_layer_drafts_as_a_reference_does(checkpoint, device, name, tmp_path, monkeypatch):
    folder = checkpoint(name, num_hidden_layers=2, num_nextn_predict_layers=1)
    reference = (ReferenceV4Mtp if name == "v4" else ReferenceMtp)(folder, tmp_path)
    core = Bench(folder, device, dtype="float32", speculative_algorithm="EAGLE").core(
        chunked_prefill_size=7
    )
    # Steps without drafts must leave the layer's keys too.
    set_lengths(core, itertools.cycle([0, 0, 3, 3, 3, 1]).__next__)
    core.pipeline.runner.draft.draw_graphs = None  # a graph would hide the logits
    seen_logits = []
    logits_of = type(core.pipeline.runner.model).logits

    def recording(model, hidden):
        logits = logits_of(model, hidden)
        if model.decoder.mtp_input:
            seen_logits.extend(logits.clone())
        return logits

    monkeypatch.setattr(type(core.pipeline.runner.model), "logits", recording)
    requests = [make_request(length, random_prompt(length), 12) for length in (9, 30)]
    expected = {request.id: run(core, [request])[request.id].tokens for request in requests}
    core.flush_cache()
    lengths = []

    def check(request, output, drafts):
        chain = list(reference.chain(request.prompt + output, len(drafts)))
        assert drafts.tolist() == [int(logits.argmax()) for logits in chain]
        for logits in chain:
            assert min(relative_error(found, logits) for found in seen_logits[-16:]) < 1e-4
        lengths.append(len(drafts))
        if len(output) % 2:  # so that some steps go on behind an accepted draft
            drafts[:1] = expected[request.id][len(output)]

    watch_drafts(core, check)
    outcomes = run(core, requests)
    assert {1, 3} <= set(lengths) and all(item.accepted for item in outcomes.values())


def test_a_model_that_drafts_for_itself_is_always_right_at_any_temperature(checkpoint, device):
    folder = checkpoint("qwen3")
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    bench = Bench(folder, device, **flags)
    stem = random_prompt(30)
    requests = [
        make_request(n, stem[: 8 * n] + [n], 25, temperature=n / 2, top_p=0.9, seed=n)
        for n in range(4)
    ]
    draw = random.Random(0)
    core = bench.core(80, chunked_prefill_size=9)
    set_lengths(core, lambda: draw.choice([0, 2, 3, 3]))
    outcomes = run(core, requests, arrivals=[0, 2, 3, 5]).values()
    assert any(item.retractions for item in outcomes) and any(x.cached_tokens for x in outcomes)
    assert all(item.proposed == item.accepted > 0 for item in outcomes)
