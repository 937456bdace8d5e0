"""DeepSeek-V4.1 in plain float64 torch, for autograd: one sequence, dense masks, no rounding.

Of the product it takes only constants: the RoPE frequencies, and those of Engram's hashes.
"""

import json
from functools import reduce
from operator import xor
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from deepseek_det.models.engram import head_primes, multipliers, token_classes
from deepseek_det.models.families import read_config


def best(scores, count):
    """A mask of each row's highest finite scores."""
    picked = scores.topk(min(count, scores.shape[1]), 1).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, picked, True) & (
        scores > -torch.inf
    )


class Reference:
    def __init__(self, folder):
        values = json.loads((folder / "config.json").read_text())
        self.config = SimpleNamespace(**values["text_config"] | values)
        self.served = read_config(folder)
        self.classes = token_classes(self.served, folder, "cpu")
        stored = load_file(folder / "model.safetensors")
        self.weights = {name: x.double().requires_grad_() for name, x in stored.items()}

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x, name=None):
        x = x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return x * self.weights[f"{name}.weight"] if name else x

    def turn(self, x, positions, ratio):
        """RoPE on the last columns of [tokens, ..., dim]."""
        frequencies = torch.tensor(self.served.rope.frequencies).double().chunk(2)[ratio > 0]
        angles = positions.view(-1, *[1] * (x.dim() - 1)) * frequencies
        width = self.config.qk_rope_head_dim
        pairs = torch.complex(x[..., -width::2], x[..., 1 - width :: 2]) * (1j * angles).exp()
        return torch.cat([x[..., :-width], torch.view_as_real(pairs).flatten(-2)], -1)

    def gates(self, copies, name):
        products = self.norm(copies.flatten(1)) @ self.weights[f"{name}_fn"].T
        scales = self.weights[f"{name}_scale"].repeat_interleave(torch.tensor([4, 4, 16]))
        read, add, mix = (products * scales + self.weights[f"{name}_base"]).split([4, 4, 16], 1)
        mix = mix.view(-1, 4, 4).softmax(2) + 1e-6
        for dim in [1] + [2, 1] * (self.config.hc_sinkhorn_iters - 1):
            mix = mix / (mix.sum(dim, keepdim=True) + 1e-6)
        return read.sigmoid() + 1e-6, 2 * add.sigmoid(), mix

    def engram(self, copies, tokens, layer):
        name = f"layers.{layer}.engram"
        factors = multipliers(self.served.engram, layer)
        primes = head_primes(self.served.engram, layer)
        padded = [self.config.engram_pad_token_id] * len(factors) + tokens

        def row(position, head):
            backs = range(2 + head // self.config.engram_n_heads)
            recent = (padded[len(factors) + position - back] for back in backs)
            terms = (int(self.classes[token]) * factors[back] for back, token in enumerate(recent))
            return sum(primes[:head]) + reduce(xor, terms) % primes[head]

        rows = [[row(at, head) for head in range(len(primes))] for at in range(len(tokens))]
        found = self.weights[f"{name}.embed.weight"][torch.tensor(rows)].flatten(1)
        keys, value = self.linear(found, f"{name}.wkv").view(len(tokens), 5, -1).split(4, 1)
        q = self.norm(copies) * self.weights[f"{name}.q_weight"]
        k = self.norm(keys) * self.weights[f"{name}.k_weight"]
        scores = (q * k).sum(2, keepdim=True) / copies.shape[2] ** 0.5
        return copies + (scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid() * value

    def make_entries(self, x, name, ratio, shared):
        groups = x[: len(x) // ratio * ratio].view(-1, ratio, x.shape[1])
        values = self.linear(groups, f"{name}.compressor.wkv")
        if ratio > 1:
            values = values * self.linear(groups, f"{name}.compressor.wgate").softmax(1)
        latents = self.norm(values.sum(1), f"{name}.compressor.norm")
        index_keys = self.norm(self.linear(latents, f"{name}.indexer.wk"), f"{name}.indexer.k_norm")
        shared.starts = torch.arange(len(groups)) * ratio
        shared.entries = self.turn(latents, shared.starts, ratio)
        shared.index_keys = self.turn(index_keys, shared.starts, ratio)

    def choose(self, x, q_latent, layer, shared):
        config = self.config
        name = f"layers.{layer}.attn.indexer"
        ratio = config.compress_ratios[layer]
        positions = torch.arange(len(x))
        q = self.linear(q_latent, f"{name}.wq_b").view(len(x), config.index_n_heads, -1)
        products = (self.turn(q, positions, ratio) @ shared.index_keys.T).relu()
        scores = torch.einsum("th,the->te", self.linear(x, f"{name}.weights_proj"), products)
        scores = scores.masked_fill(shared.starts + ratio - 1 > positions[:, None], -torch.inf)
        size = config.candidate_block_size
        if layer == config.candidate_source_layer_id:
            blocks = torch.stack([block.amax(1) for block in scores.split(size, 1)], 1)
            blocks[positions, (positions + 1 - ratio) // ratio // size] = torch.inf
            picked = best(blocks, config.candidate_topk_blocks)
            shared.candidates = picked[:, torch.arange(scores.shape[1]) // size]
        elif layer > config.candidate_source_layer_id:
            scores = scores.masked_fill(~shared.candidates, -torch.inf)
        shared.chosen = best(scores, config.index_topk)

    def attention(self, x, layer, shared):
        config = self.config
        name = f"layers.{layer}.attn"
        ratio = config.compress_ratios[layer]
        positions = torch.arange(len(x))
        q_latent = self.norm(self.linear(x, f"{name}.wq_a"), f"{name}.q_norm")
        q = self.linear(q_latent, f"{name}.wq_b").view(len(x), -1, config.head_dim)
        keys = self.norm(self.linear(x, f"{name}.wkv"), f"{name}.kv_norm")
        keys = self.turn(keys, positions, ratio)
        distances = positions[:, None] - positions
        is_seen = (distances >= 0) & (distances < config.sliding_window)
        if layer in config.kv_source_layer_ids:
            self.make_entries(x, name, ratio, shared)
        if layer in config.index_source_layer_ids:
            self.choose(x.detach(), q_latent.detach(), layer, shared)
        if ratio:
            keys = torch.cat([keys, shared.entries])
            is_seen = torch.cat([is_seen, shared.chosen], 1)
        scores = self.turn(q, positions, ratio) @ keys.T / config.head_dim**0.5
        scores = scores.masked_fill(~is_seen[:, None], -torch.inf)
        sinks = self.weights[f"{name}.attn_sink"][:, None].expand(len(x), -1, 1)
        out = torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ keys
        out = self.turn(out, -positions, ratio).view(len(x), config.o_groups, -1)
        by_group = self.weights[f"{name}.wo_a.weight"].view(config.o_groups, -1, out.shape[2])
        return self.linear(torch.einsum("tgd,grd->tgr", out, by_group).flatten(1), f"{name}.wo_b")

    def expert(self, x, name):
        limit = self.config.swiglu_limit
        gate = self.linear(x, f"{name}.w1").clamp(max=limit)
        up = self.linear(x, f"{name}.w3").clamp(-limit, limit)
        return self.linear(F.silu(gate) * up, f"{name}.w2")

    def ffn(self, x, layer, shared):
        name = f"layers.{layer}.ffn"
        scores = F.softplus(self.linear(x, f"{name}.gate")).sqrt()
        biased = scores + self.weights[f"{name}.gate.bias"]
        shares = scores * best(biased, self.config.num_experts_per_tok)
        shares = 1.5 * shares / shares.sum(1, keepdim=True)
        out = self.expert(x, f"{name}.shared_experts")
        for index, share in enumerate(shares.T):
            out = out + share[:, None] * self.expert(x, f"{name}.experts.{index}")
        return out

    def logits(self, tokens):
        copies = self.weights["embed.weight"][tokens][:, None].expand(-1, 4, -1)
        read = torch.eye(4)[0].double().expand(len(tokens), 4)
        shared = SimpleNamespace()
        for layer in range(self.config.num_hidden_layers):
            if layer in self.config.engram_layer_ids:
                copies = self.engram(copies, tokens, layer)
            for name, block in (("attn", self.attention), ("ffn", self.ffn)):
                x = torch.einsum("tc,tch->th", read, copies)
                out = block(self.norm(x, f"layers.{layer}.{name}_norm"), layer, shared)
                read, add, mix = self.gates(copies, f"layers.{layer}.hc_{name}")
                copies = torch.einsum("tcd,tch->tdh", mix, copies) + add[..., None] * out[:, None]
        return self.linear(self.norm(torch.einsum("tc,tch->th", read, copies), "norm"), "head")

    def gradients(self, rollouts):
        """The gradients of the loss in `trainers.gradients`, by published name."""
        parts = []
        for tokens, _ in rollouts:
            logprobs = (self.logits(tokens)[:-1] / 0.7).log_softmax(1)
            parts.append(logprobs[range(len(logprobs)), tokens[1:]])
        logprobs = torch.cat(parts)
        (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
        found = {name: x.grad for name, x in self.weights.items() if "engram.embed" not in name}
        return {name: grad.float() for name, grad in found.items() if grad is not None}
