"""The oracle: transformers in float32, on weights that are dequantized here and not by
the product.
"""

import json

import torch
from safetensors.torch import load_file


def dequantize_mxfp4(blocks, scales):
    """By the format's definition: a sign, two exponent bits and one mantissa bit.

    Float64 [..., rows, depth].
    """
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    sign = 1 - 2 * (codes // 8)
    exponent = codes // 2 % 4
    mantissa = (codes % 2).double() / 2
    magnitude = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2**exponent / 2)
    powers = torch.tensor(
        [2.0 ** (scale - 127) for scale in range(256)], dtype=torch.float64, device=scales.device
    )
    return (sign * magnitude * powers[scales.long()][..., None]).flatten(-2)


def dequantize_fp8(values, scales):
    return (
        values.float()
        * torch.kron(scales, torch.ones(128, 128))[: values.shape[0], : values.shape[1]]
    )


def plain_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in list(tensors):
        if name.endswith(".scale"):  # DeepSeek-V4's
            matrix = name.removesuffix("scale") + "weight"
            values = tensors[matrix]
            scales = tensors.pop(name)
            if values.dtype == torch.int8:
                blocks = values.view(torch.uint8).unflatten(1, (-1, 16))
                tensors[matrix] = dequantize_mxfp4(blocks, scales.view(torch.uint8))
            else:
                tensors[matrix] = dequantize_fp8(values, scales.float())
        elif name.endswith("_scale_inv"):
            matrix = name.removesuffix("_scale_inv")
            tensors[matrix] = dequantize_fp8(tensors[matrix], tensors.pop(name))
        elif name.endswith("_blocks"):
            matrix = name.removesuffix("_blocks")
            tensors[matrix] = dequantize_mxfp4(
                tensors.pop(name), tensors.pop(f"{matrix}_scales")
            ).mT.contiguous()
    return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


def reference_model(folder):
    import transformers

    values = json.loads((folder / "config.json").read_text())
    values = {
        key: value
        for key, value in values.items()
        if key not in ("quantization_config", "model_type")
    }
    kind = getattr(transformers, values["architectures"][0])
    model, report = kind.from_pretrained(
        None,
        config=kind.config_class.from_dict(values),
        state_dict=plain_tensors(folder),
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    # So our files have the published names and shapes, and no others.
    assert not any(report.values()), report
    return with_glm_latent_norms(model)


def with_glm_latent_norms(model):
    """GLM's makers, SGLang and vLLM use rms_norm_eps in these norms. transformers uses 1e-6."""
    for name, module in model.named_modules():
        if type(model).__name__.startswith("Glm") and name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


@torch.no_grad()
def reference_logits(folder, token_ids):
    return reference_model(folder)(torch.tensor([token_ids])).logits[0]
