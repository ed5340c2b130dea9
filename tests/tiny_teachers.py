"""Random DINOv2 and Depth Anything models, saved as the hub holds them."""


def tiny_teachers(folder):
    """Each teacher's settings, by name."""
    import transformers as t

    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 14, "image_size": 518}
    t.Dinov2Model(t.Dinov2Config(**sizes)).save_pretrained(folder / "dino")
    encoder = t.Dinov2Config(**sizes, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    depth = t.DepthAnythingConfig(backbone_config=encoder, reassemble_hidden_size=16, neck_hidden_sizes=[4] * 4)
    t.DepthAnythingForDepthEstimation(depth).save_pretrained(folder / "depth")
    return {"dinov2": {"model": str(folder / "dino")}, "depth-anything": {"model": str(folder / "depth")}}
