"""Inputs with images and video. Each function takes the model and returns keyword arguments."""

import functools
import importlib
import inspect

import torch

from .inputs import BATCH, placeholders, prompt, text, tokens

# Patches as (time, height, width), one grid per row. Not square, so that swapped axes show.
_IMAGE_GRIDS = [[1, 6, 10], [1, 10, 6]]
_VIDEO_GRIDS = [[2, 4, 6], [2, 6, 4]]


def _patches(vision, grids, flat=True):
    count, size = int(grids.prod(-1).sum()), vision.patch_size
    if not flat:
        return torch.randn(count, 3, size, size)
    frames = getattr(vision, "temporal_patch_size", None) or getattr(vision, "patch_temporal", 1)
    return torch.randn(count, 3 * frames * size * size)


def _with_token_types(model, inputs):
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    return inputs


def _image_prompt(model, **image):
    count = placeholders(model, model.base_model.get_image_features(**image, return_dict=True))
    return _with_token_types(model, prompt((model.config.image_token_id, count)) | image)


def grid_image(model, flat=True, grids=_IMAGE_GRIDS, **extra):
    """Text around an image given as a list of patches, the way of Qwen2-VL."""
    grids = torch.tensor(grids)
    pixels = _patches(model.config.vision_config, grids, flat)
    return _image_prompt(model, pixel_values=pixels, image_grid_thw=grids, **extra)


grid_image_unflattened = functools.partial(grid_image, flat=False)
# A token ends each line of the image, so only equal grids give rows of equal length.
grid_image_lines = functools.partial(grid_image, grids=_IMAGE_GRIDS[:1] * BATCH)
grid_image_merged = functools.partial(grid_image, image_merge_sizes=torch.full((BATCH,), 2))


def grid_image_channels_last(model):
    side = model.config.vision_config.patch_size * model.config.vision_config.spatial_merge_size
    grids = torch.tensor([[1, 3, 5], [1, 5, 3]])
    return _image_prompt(model, pixel_values=torch.randn(BATCH * 15, side, side, 3), image_grid_thw=grids)


def grid_video(model, frames_apart=False):
    """An image and then a video, whose frames are one span of tokens or have text between them."""
    config, image = model.config, grid_image(model)
    grids = torch.tensor(_VIDEO_GRIDS)
    frames, per_frame = 2, 6
    token = config.video_token_id
    video = prompt(*[(token, per_frame)] * frames if frames_apart else [(token, frames * per_frame)])["input_ids"]
    input_ids = torch.cat([image["input_ids"], video], dim=1)
    return image | {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "mm_token_type_ids": torch.cat([image["mm_token_type_ids"], 2 * (video == token)], dim=1),
        "pixel_values_videos": _patches(config.vision_config, grids),
        "video_grid_thw": grids,
    }


grid_video_frames = functools.partial(grid_video, frames_apart=True)


def glm_video(model):
    """An image in the first row and a video in the second.

    GLM writes both with the image token and refuses `pixel_values` together with `pixel_values_videos`. Its tower
    takes a video frame by frame, so the frames travel with the image; the positions are still a video's.
    """
    config = model.config
    image = torch.cat([prompt((config.image_token_id, 12))["input_ids"][0], tokens(2)])
    video = prompt(*[(config.image_token_id, 6)] * 2)["input_ids"][0]
    input_ids = torch.stack([image, video])
    grids = torch.tensor([[1, 6, 8], [1, 4, 6], [1, 4, 6]])
    return {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "mm_token_type_ids": (input_ids == config.image_token_id) * torch.tensor([[1], [2]]),
        "pixel_values": _patches(config.vision_config, grids),
        "image_grid_thw": grids,
        "video_grid_thw": torch.tensor([[2, 4, 6]]),
    }


def bracketed_image(model):
    inputs = grid_image(model)
    inputs["input_ids"][:, 3] = model.config.image_start_token_id
    inputs["input_ids"][:, -5] = model.config.image_end_token_id
    return inputs


def image_and_sound(model):
    image, sound = grid_image(model), prompt((model.config.audio_token_id, 6))
    audio = model.config.audio_config
    return (
        image
        | {name: torch.cat([image[name], sound[name]], dim=1) for name in sound}
        | {
            "input_features": torch.randn(BATCH, audio.feature_size, 6 * 8),
            "chunk_sample_lengths": torch.full((BATCH,), 6 * audio.samples_per_token),
        }
    )


def omni_image(model):
    """The omni models find an image by the token before it."""
    inputs = grid_image(model)
    inputs["input_ids"][:, 3] = model.config.vision_start_token_id
    return inputs


def glm_image(model):
    """A source image, and the grid of the image to generate."""
    config = model.config
    source, target = [1, 3, 5], [1, 2, 3]
    inputs = prompt((config.image_token_id, 15))
    inputs["input_ids"][:, [3, -1]] = config.image_start_token_id
    inputs["input_ids"][:, 19] = config.image_end_token_id
    return inputs | {
        "pixel_values": _patches(config.vision_config, torch.tensor([source] * BATCH)),
        "image_grid_thw": torch.tensor([source, target] * BATCH),
        "images_per_sample": torch.full((BATCH,), 2),
    }


def _coordinates(*sides):
    return torch.cartesian_prod(*map(torch.arange, sides))


def gemma4_image(model):
    positions = torch.stack([_coordinates(6, 9), _coordinates(9, 6)])
    pixels = torch.rand(BATCH, 54, 3 * model.config.vision_config.patch_size**2)
    inputs = prompt((model.config.image_token_id, 6)) | {"pixel_values": pixels, "image_position_ids": positions}
    return _with_token_types(model, inputs)


def square_image(model):
    """For the towers that take one fixed size."""
    vision = model.config.vision_config
    side = getattr(vision, "sam_config", vision).image_size
    pixels = torch.randn(BATCH, 3, side, side)
    if model.config.model_type == "llama4":
        return prompt((model.config.image_token_id, 4)) | {"pixel_values": pixels}
    return _image_prompt(model, pixel_values=pixels)


def pixtral_image(model):
    sizes = torch.tensor([[56, 84]] * BATCH)
    return prompt((model.config.image_token_id, 6)) | {
        "pixel_values": torch.randn(BATCH, 3, 56, 84),
        "image_sizes": sizes,
    }


def molmo3_image(model):
    """One crop of 4 by 4 patches, pooled 2 by 2."""
    pooling = torch.arange(16).view(2, 2, 2, 2).transpose(1, 2).reshape(4, 4)
    return _image_prompt(
        model,
        pixel_values=torch.randn(BATCH, 16, 3 * model.config.vision_config.patch_size**2),
        image_token_pooling=pooling.repeat(BATCH, 1),
        image_grids=torch.tensor([[0, 0, 2, 2]] * BATCH),
        image_num_crops=torch.ones(BATCH, dtype=torch.long),
        image_position_ids=_coordinates(1, 4, 4).repeat(BATCH, 1, 1),
    )


def idefics_image(model):
    side, inputs = model.config.vision_config.image_size, text(model)
    mask = torch.ones(*inputs["input_ids"].shape, 1, dtype=torch.long)
    return inputs | {"pixel_values": torch.randn(BATCH, 1, 3, side, side), "image_attention_mask": mask}


def two_axis_text(model):
    """Text with different positions on the two axes, as image patches have."""
    return text(model) | {"position_ids": 3 * _coordinates(2, 7).T[:, None].repeat(1, BATCH, 1)}


def robot_observation(model):
    vlm = model.config.vlm_config
    side = vlm.vision_config.image_size
    return prompt((vlm.image_token_id, (side // vlm.vision_config.patch_size) ** 2)) | {
        "pixel_values": torch.randn(BATCH, 1, 3, side, side),
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
    }


def sam3_image(model):
    side = model.config.vision_config.backbone_config.image_size
    return {"pixel_values": torch.randn(BATCH, 3, side, side), "input_ids": tokens()}


def tracked_video(model):
    """The second frame of a video, since the memory attention rotates only once there is a frame to remember."""
    name = type(model).__name__.replace("Model", "InferenceSession")
    side = model.config.image_size
    session = getattr(importlib.import_module(type(model).__module__), name)(
        video=torch.randn(2, 3, side, side), video_height=side, video_width=side, dtype=torch.float32
    )
    click = {"point_coords": torch.tensor([[[[20.0, 40.0]]]]), "point_labels": torch.ones(1, 1, 1, dtype=torch.int32)}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, click)
    session.obj_with_new_inputs = [1]
    # A model that sees no object returns a constant mask.
    model.mask_decoder.pred_obj_score_head.proj_out.bias.fill_(20.0)
    model(session, frame_idx=0)
    return {"inference_session": session, "frame_idx": 1}
