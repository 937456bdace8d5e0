"""DeepSeek-V4's two kinds of drafter, put together from transformers' V4 layers."""

import json
import re
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from ..models.reference import plain_tensors, reference_model


class _Drafter:
    """The served model and the drafter's layers, each as a model of transformers.

    `extras` has the drafter's tensors that such a model has no place for.
    """

    def __init__(self, folder, scratch, layers, extras):
        self.config = json.loads((folder / "config.json").read_text())
        tensors = plain_tensors(folder)
        own = {name: tensors[name] for name in ("embed.weight", "head.weight")}
        self.extras = {}
        for name in list(tensors):
            if found := re.fullmatch(r"mtp\.(\d+)\.(.*)", name):
                layer, rest = found.groups()
                tensor = tensors.pop(name)
                if rest.startswith(extras):
                    self.extras[rest.removesuffix(".weight")] = tensor
                elif rest.startswith(("hc_head", "norm")):
                    own[rest] = tensor
                else:
                    own[f"layers.{layer}.{rest}"] = tensor

        def model(weights, **changes):
            save_file(weights, scratch / "model.safetensors")
            (scratch / "config.json").write_text(json.dumps(self.config | changes))
            found = reference_model(scratch)
            found.model.hc_head.register_forward_pre_hook(self._note_copies)
            return found

        self.served = model(tensors)
        self.drafter = model(
            own, num_hidden_layers=layers, num_hash_layers=0, compress_ratios=[0] * layers
        )

    def _note_copies(self, module, inputs):
        self.copies = inputs[0][0]

    def normalized(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.extras[name], self.config["rms_norm_eps"])


class ReferenceV4Mtp(_Drafter):
    """The MTP layer reads and returns the residual's copies."""

    def __init__(self, folder, scratch):
        super().__init__(folder, scratch, 1, ("enorm", "hnorm", "e_proj", "h_proj"))
        self.drafter.model.layers[0].register_forward_pre_hook(lambda *_: self.mixed[None])

    def projected(self, x, letter):
        return F.linear(self.normalized(x, f"{letter}norm"), self.extras[f"{letter}_proj"])

    @torch.no_grad()
    def chain(self, tokens, length):
        tokens = list(tokens)
        self.served(torch.tensor([tokens[:-1]]))
        copies = self.copies
        for _ in range(length):
            embedded = self.drafter.model.embed_tokens(torch.tensor(tokens[1:]))
            self.mixed = self.projected(embedded, "e")[:, None] + self.projected(copies, "h")
            logits = self.drafter(torch.tensor([tokens[1:]])).logits[0, -1]
            copies = torch.cat([copies, self.copies[-1:]])
            tokens.append(int(logits.argmax()))
            yield logits


class ReferenceV4Dspark(_Drafter):
    """The block follows the context as one sequence, whose earlier rows only supply keys."""

    def __init__(self, folder, scratch, targets):
        super().__init__(folder, scratch, len(targets), ("main_", "markov", "confidence"))
        self.taps = []
        for layer in targets:
            self.served.model.layers[layer].register_forward_hook(self._note_tap)
        for layer in self.drafter.model.layers:
            layer.self_attn.kv_proj.register_forward_pre_hook(self._with_context)
        self.drafter.model.hc_head.register_forward_hook(self._note_hidden)

    def _note_tap(self, module, inputs, copies):
        self.taps.append(copies[0].mean(1))

    def _note_hidden(self, module, inputs, hidden):
        self.hidden = hidden[0, len(self.context) :]

    def _with_context(self, module, inputs):
        return torch.cat([self.context[None], inputs[0][:, len(self.context) :]], 1)

    @torch.no_grad()
    def block(self, tokens):
        """The greedy guesses after `tokens`, their logits and their confidences."""
        anchor = len(tokens) - 1
        self.taps.clear()
        self.served(torch.tensor([tokens[:anchor]]))
        projected = F.linear(torch.cat(self.taps, 1), self.extras["main_proj"])
        self.context = self.normalized(projected, "main_norm")
        noise = [self.config["dspark_noise_token_id"]] * (self.config["dspark_block_size"] - 1)
        ids = torch.tensor([tokens + noise])
        mask = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
        mask[..., : max(anchor - self.config["sliding_window"], 0)] = -torch.inf
        logits = self.drafter(ids, attention_mask={"block": mask}, use_cache=False).logits
        logits = logits[0, anchor:]
        embedding = self.extras["markov_head.markov_w1"]
        chain = tokens[-1:]
        for row in logits:
            row += self.extras["markov_head.markov_w2"] @ embedding[chain[-1]]
            chain.append(int(row.argmax()))
        features = torch.cat([self.hidden, embedding[chain[:-1]]], 1)
        confidences = (features @ self.extras["confidence_head.proj"][0]).sigmoid()
        return SimpleNamespace(token_ids=chain[1:], logits=logits, confidences=confidences)
