"""Checkpoint conversion, compared with timm on small random ViTs."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.samples import load_photo
from tokencut_rt import TokenCut, TokenCutError
from tokencut_rt.models.model import open_model

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
pytestmark = pytest.mark.usefixtures("isolated_cache")

SMALL_VIT = {"img_size": 64, "embed_dim": 48, "depth": 3, "num_heads": 4}
VARIANTS = {
    "patch 8": ("vit_small_patch8_224", {}),
    "mae": ("vit_base_patch16_224", {"global_pool": "avg"}),
    "no qkv bias": ("vit_base_patch16_224", {"qkv_bias": False, "mlp_ratio": 2.5}),
    "deit": ("deit_small_distilled_patch16_224", {}),
    "deit3": ("deit3_small_patch16_224", {}),
    "registers": ("vit_small_patch14_reg4_dinov2", {"img_size": 56}),
}


def save_random_vit(directory, architecture, options, dtype=torch.float32):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    vit = timm.create_model(architecture, **SMALL_VIT | options).eval().requires_grad_(False)
    for parameter in vit.parameters():
        parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).to(dtype))
    save_file(
        {name: t.to(dtype) for name, t in vit.state_dict().items()}, directory / "model.safetensors"
    )
    preprocessing = {name: vit.pretrained_cfg[name] for name in ("mean", "std")}
    config = {
        "architecture": architecture,
        "model_args": SMALL_VIT,
        "pretrained_cfg": preprocessing,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return vit


def compute_timm_keys(vit, frame):
    mean, std = (torch.tensor(vit.pretrained_cfg[name]) for name in ("mean", "std"))
    captured = []
    vit.blocks[-1].attn.qkv.register_forward_hook(lambda _, __, qkv: captured.append(qkv))
    vit(((torch.tensor(frame) / 255 - mean) / std).permute(2, 0, 1)[None])
    dinov2 = "dinov2" in vit.pretrained_cfg["architecture"]  # the conversion drops its key bias
    qkv = captured[0] - vit.blocks[-1].attn.qkv.bias if dinov2 else captured[0]
    return qkv[:, vit.num_prefix_tokens :].chunk(3, dim=2)[1].numpy()


@pytest.mark.parametrize("engine", ["openvino", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_keys_match_timm(tmp_path, variant, engine):
    vit = save_random_vit(
        tmp_path, *VARIANTS[variant], torch.bfloat16 if variant == "mae" else torch.float32
    )
    frame = load_photo("coffee", vit.patch_embed.img_size)
    cut = TokenCut(
        engine=engine, precision="fp32", device="cpu", backbone=tmp_path / "model.safetensors"
    )
    np.testing.assert_allclose(
        cut.engine.compute_keys(frame[None]), compute_timm_keys(vit, frame), atol=1e-4
    )


def test_hub_dinov2_keys_match_timm(tmp_path):
    from safetensors.torch import load_file

    from tokencut_rt.models import hub
    from tokencut_rt.models.checkpoints import _rename_to_timm

    tensors = load_file(hub.download_file("facebook/dinov2-small", "model.safetensors", None))
    renamed = _rename_to_timm({name: tensor.numpy() for name, tensor in tensors.items()})
    vit = timm.create_model("vit_small_patch14_dinov2.lvd142m").eval().requires_grad_(False)
    vit.load_state_dict(
        {name: torch.tensor(t) for name, t in renamed.items() if name != "mask_token"}
    )
    cut = TokenCut(backbone="dinov2-small", precision="fp32", device="cpu")
    frame = load_photo("coffee", (518, 518))
    np.testing.assert_allclose(
        cut.engine.compute_keys(frame[None]), compute_timm_keys(vit, frame), atol=5e-3
    )
    assert len(cut(frame)) == 1


def test_moco_checkpoint_requires_heads_and_uses_paper_tau(tmp_path):
    vit = timm.create_model("vit_small_patch16_224", depth=2, num_heads=12).requires_grad_(False)
    vit.pos_embed.copy_(torch.outer(torch.arange(197.0), torch.arange(384.0)).sin())
    weights = {f"module.base_encoder.{name}": t.numpy() for name, t in vit.state_dict().items()}
    save_file(weights, path := tmp_path / "moco.safetensors")
    with pytest.raises(TokenCutError, match="MoCo v3's ViT-S has 12"):
        open_model(path)
    architecture = open_model(path, heads=12).architecture
    assert (architecture.heads, architecture.tau) == (12, 0.3)


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("vit_base_patch16_224", {"qk_norm": True}, "_norm"),
        ("vit_base_patch16_224", {"class_token": False, "global_pool": "avg"}, "cls_token"),
        ("vit_base_patch16_clip_224", {}, "clip"),
    ],
)
def test_unsupported_architecture_is_rejected(tmp_path, architecture, options, cause):
    save_random_vit(tmp_path, architecture, options)
    with pytest.raises(TokenCutError, match=f"not a plain ViT.*{cause}"):
        open_model(tmp_path)


def test_changed_weights_get_new_cache_entry(tmp_path):
    entry_names = []
    for depth in (2, 3):
        save_random_vit(tmp_path, "vit_base_patch16_224", {"depth": depth})
        entry_names.append(open_model(tmp_path).get_onnx_path().name)
    assert entry_names[0] != entry_names[1]
