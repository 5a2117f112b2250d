"""The tiny vision encoders that transformers lacks, as the tensors and the metadata of an mmproj."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from PIL import Image, ImageOps
from transformers import MiniCPMV4_6ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from full.vision_configs import CLIP, HALF, QWEN_IMAGE, QWEN_MARKS
from support.llama import Config

Shapes = dict[str, list[int]]
Views = list[str | Image.Image]
BICUBIC = Image.Resampling.BICUBIC
WIDTH, INNER, LAYERS, TEXT_WIDTH = 32, 48, 3, 128
QUERIES = 5


def whole(image: Image.Image, *_: int) -> Views:
    return [image]


@dataclass(frozen=True)
class Mmproj:
    metadata: Config
    """After `clip.`, or else after `clip.vision.`."""
    shapes: Shapes
    marks: list[str]
    """The first is the token of an image's rows."""
    sizes: list[list[int]]
    views: Callable[[Image.Image, int, int], Views] = whole
    """Of an image with its index and the prompt's count: the text and the resized tiles of the original processor,
    where libmtmd has other ones. It resizes with filters of its own."""
    image: str = "<image>"
    statistics: Config = field(default_factory=HALF.copy)


def linears(bias: bool = True, **sizes: list[int]) -> Shapes:
    """Two underscores in a name stand for a dot. A size of one axis makes a norm."""
    named = {name.replace("__", "."): shape for name, shape in sizes.items()}
    return {f"{name}.weight": it for name, it in named.items()} | {
        f"{name}.bias": it[:1] for name, it in named.items() if bias
    }


def within(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def tower(layer: Shapes, patch: int, positions: int = 0, bias: bool = True) -> Shapes:
    shapes = linears(bias, v__patch_embd=[WIDTH, 3, patch, patch])
    shapes |= {"v.position_embd.weight": [positions, WIDTH]} if positions else {}
    for index in range(LAYERS):
        shapes |= within(f"v.blk.{index}", layer)
    return shapes


def stretched(side: int) -> Callable[..., Views]:
    return lambda image, *_: [image.resize((side, side), BICUBIC)]


def as_qwen(image: Image.Image, *_: int) -> Views:
    return [image.resize(smart_resize(image.height, image.width, 28, 3136, 200_704)[::-1], BICUBIC)]


def padded_with_the_mean(image: Image.Image, *_: int) -> Views:
    side = max(image.size)
    square = Image.new("RGB", (side, side), tuple(int(255 * it) for it in CLIP["image_mean"]))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return [square.resize((48, 48), BICUBIC)]


def sliced(image: Image.Image, index: int, _: int, is_old: bool = False) -> Views:
    """With the sizes of MiniCPM-V 4.6, whose blocks are four patches on a side."""
    sizes = MiniCPMV4_6ImageProcessorPil(patch_size=1, scale_resolution=48)([image])
    (overview, *slices), (rows, cols) = (
        [(4 * (w // 4), 4 * (h // 4)) for h, w in sizes["target_sizes"]],
        sizes["grids"][0],
    )
    views: Views = [
        "" if is_old else f"<image_id>{index}</image_id>",
        "<image>",
        image.resize(overview, BICUBIC),
        "</image>",
    ]
    if not slices:
        return views
    width, height = slices[0]
    sheet, mark = image.resize((cols * width, rows * height), BICUBIC), "image" if is_old else "slice"
    views.append("<slice>" * is_old)
    for row in range(rows):
        views.append("\n" * (row > 0))
        for col in range(cols):
            box = (col * width, row * height, (col + 1) * width, (row + 1) * height)
            views += [f"<{mark}>", sheet.crop(box), f"</{mark}>"]
    return [*views, "</slice>" * is_old]


SQUARE = [WIDTH, WIDTH]
FEED = linears(ln1=[WIDTH], ln2=[WIDTH], attn_out=SQUARE, ffn_up=[INNER, WIDTH], ffn_down=[WIDTH, INNER])
LAYER = FEED | linears(attn_q=SQUARE, attn_k=SQUARE, attn_v=SQUARE)
FUSED = FEED | linears(attn_qkv=[3 * WIDTH, WIDTH])
LAST_NORM = linears(v__post_ln=[WIDTH])
MERGER = linears(mm__0=[4 * WIDTH, 4 * WIDTH], mm__2=[TEXT_WIDTH, 4 * WIDTH])
AREAS = {"image_min_pixels": 3136, "image_max_pixels": 200_704, "patch_size": 14, "image_size": 560}
GELU, SILU = {"use_gelu": True}, {"use_silu": True}
SIZES = [[72, 96], [150, 41]]
WIDE = [TEXT_WIDTH, TEXT_WIDTH]

MIMO_LAYER = linears(False, ln1=[WIDTH], ln2=[WIDTH]) | linears(attn_qkv=[96, WIDTH], attn_out=[WIDTH, 64])
MIMO_LAYER |= linears(ffn_gate=[INNER, WIDTH], ffn_up=[INNER, WIDTH], ffn_down=[WIDTH, INNER]) | {"attn_sinks": [4]}

DOTS_LAYER = linears(False, norm1=[WIDTH], norm2=[WIDTH], attn__qkv=[3 * WIDTH, WIDTH], attn__proj=SQUARE)
DOTS_LAYER |= linears(False, mlp__fc1=[INNER, WIDTH], mlp__fc2=[WIDTH, INNER], mlp__fc3=[INNER, WIDTH])
DOTS = linears(patch_embed__patchifier__proj=[WIDTH, 3, 14, 14], merger__ln_q=[WIDTH])
DOTS |= linears(False, patch_embed__patchifier__norm=[WIDTH], post_trunk_norm=[WIDTH])
DOTS |= {name.replace("mm.", "merger.mlp."): shape for name, shape in MERGER.items()}
for layer in range(LAYERS):
    DOTS |= within(f"blocks.{layer}", DOTS_LAYER)

RESAMPLER = linears(ln_q=[TEXT_WIDTH], ln_kv=[TEXT_WIDTH], ln_post=[TEXT_WIDTH])
RESAMPLER |= linears(attn__q=WIDE, attn__k=WIDE, attn__v=WIDE, attn__out=WIDE)
RESAMPLER |= linears(False, kv=[TEXT_WIDTH, WIDTH], proj=WIDE) | {"query": [QUERIES, TEXT_WIDTH], "pos_embed_k": [2, 2]}
MINICPM = Mmproj(
    GELU
    | {"projector_type": "resampler", "minicpmv_version": 3, "minicpmv_query_num": QUERIES}
    | {"patch_size": 4, "image_size": 48},
    tower(LAYER, 4, 70 * 70) | LAST_NORM | within("resampler", RESAMPLER),
    ["<unk>", "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"],
    [[22, 37], [150, 93]],
    sliced,
    "(<image>./</image>)",
)

# libmtmd takes their grid for 24 by 24, and misplaces a class token, so these have none.
MOBILE_TOWER = tower(LAYER, 2, 24 * 24)
MOBILE: Config = GELU | {"patch_size": 2, "image_size": 48, "feature_layer": [2], "attention.layer_norm_epsilon": 1e-5}
LDP_BLOCK = linears(False, **{"0.0": [TEXT_WIDTH, 1, 3, 3], "2.0": WIDE})
LDP_BLOCK |= linears(
    True, **{"0.1": [TEXT_WIDTH], "1.fc1": [WIDTH, TEXT_WIDTH], "1.fc2": [TEXT_WIDTH, WIDTH], "2.1": [TEXT_WIDTH]}
)
LDP = (
    linears(mlp__1=[TEXT_WIDTH, WIDTH], mlp__3=WIDE)
    | within("mb_block.1.block", LDP_BLOCK)
    | within("mb_block.2.block", LDP_BLOCK)
)
LDP_V2 = linears(mlp__0=[TEXT_WIDTH, WIDTH], mlp__2=WIDE, peg__0=[TEXT_WIDTH, 1, 3, 3])

ADAPTER = linears(conv=[TEXT_WIDTH, WIDTH, 2, 2], linear__norm1=[TEXT_WIDTH]) | {
    "boi": [1, 1, TEXT_WIDTH],
    "eoi": [1, 1, TEXT_WIDTH],
}
ADAPTER |= linears(False, linear__linear=WIDE, linear__gate=[INNER, TEXT_WIDTH])
ADAPTER |= linears(False, linear__dense_h_to_4h=[INNER, TEXT_WIDTH], linear__dense_4h_to_h=[TEXT_WIDTH, INNER])

COGVLM = linears(
    False, model__fc=[TEXT_WIDTH, WIDTH], gate=[INNER, TEXT_WIDTH], up=[INNER, TEXT_WIDTH], down=[TEXT_WIDTH, INNER]
)
COGVLM |= linears(post_fc_norm=[TEXT_WIDTH])


def convnext(width: int) -> Shapes:
    return linears(dw=[width, 1, 7, 7], ln=[width], pw1=[INNER, width], grn=[INNER], pw2=[width, INNER])


YASA2 = linears(
    v__patch_embd=[16, 3, 2, 2],
    v__patch_ln=[16],
    v__backbone_ln=[WIDTH],
    mm__0=[INNER, WIDTH],
    mm__2=[TEXT_WIDTH, INNER],
)
YASA2 |= within("v.stage.0.blk.0", convnext(16)) | within(
    "v.stage.1", linears(down__ln=[16], down__conv=[WIDTH, 16, 2, 2])
)
YASA2 |= within("v.stage.1.blk.0", convnext(WIDTH)) | within("v.stage.1.blk.1", convnext(WIDTH))
YASA2 |= {"v.vision_pos_embed": [256, WIDTH]}

PSY_MARKS = ["<|image|>", "<|global_image|>", *(f"<row_{row}_col_{col}>" for row in range(1, 5) for col in range(1, 5))]
VISIONPSY = Mmproj(
    GELU
    | {"projector_type": "visionpsy", "patch_size": 4, "image_size": 32, "preproc_image_size": 128}
    | {"projector.scale_factor": 2},
    tower(LAYER, 4, 100) | LAST_NORM | linears(False, mm__model__fc=[TEXT_WIDTH, 4 * WIDTH]),
    PSY_MARKS,
    [[22, 30], [150, 41]],
    image="<|image|>",
)

MMPROJS = {
    # Its tensors have the names of its checkpoint, and go through the converter.
    "dots_ocr": Mmproj(
        {},
        within("vision_tower", DOTS),
        ["<|imgpad|>", "<|img|>", "<|endofimg|>"],
        SIZES,
        as_qwen,
        "<|img|><|imgpad|><|endofimg|>",
        CLIP,
    ),
    "minicpmv": MINICPM,
    "minicpmv_2_5": replace(
        MINICPM, metadata=MINICPM.metadata | {"minicpmv_version": 2}, views=partial(sliced, is_old=True)
    ),
    "mimovl": Mmproj(
        SILU
        | AREAS
        | {"projector_type": "mimovl", "attention.head_count": 4, "attention.head_count_kv": 1}
        | {"window_size": 9, "wa_pattern_mode": [1, -1, 0]},
        tower(MIMO_LAYER, 14, bias=False)
        | {"v.patch_embd.weight.1": [WIDTH, 3, 14, 14]}
        | linears(False, v__post_ln=[WIDTH], mm__0=[INNER, 4 * WIDTH], mm__2=[TEXT_WIDTH, INNER]),
        QWEN_MARKS,
        SIZES,
        as_qwen,
        QWEN_IMAGE,
        CLIP,
    ),
    "youtuvl": Mmproj(
        GELU
        | {"projector_type": "youtuvl", "patch_size": 16, "image_size": 560, "window_size": 64}
        | {"wa_layer_indexes": [1], "spatial_merge_size": 2},
        tower(LAYER, 16)
        | {"v.patch_embd.weight": [WIDTH, 768]}
        | LAST_NORM
        | MERGER
        | linears(False, mm__input_norm=[WIDTH]),
        QWEN_MARKS,
        [[64, 96], [160, 96]],
        image=QWEN_IMAGE,
    ),
    "phi4": Mmproj(
        GELU
        | {"projector_type": "phi4", "patch_size": 17, "image_size": 85}
        | {"image_min_pixels": 289 * 8, "image_max_pixels": 289 * 300},
        tower(LAYER, 17, 25) | linears(mm__0=[INNER, WIDTH], mm__2=[TEXT_WIDTH, INNER]),
        ["<image>"],
        [[51, 68], [136, 34]],
    ),
    "nemotron_v2_vl": Mmproj(
        GELU | {"projector_type": "nemotron_v2_vl", "patch_size": 8, "image_size": 48, "projector.scale_factor": 2},
        tower(FUSED, 8, 36, bias=False)
        | {"v.class_embd": [3, WIDTH]}
        | within(
            "mm.model.mlp", linears(False, **{"0": [4 * WIDTH], "1": [INNER, 4 * WIDTH], "3": [TEXT_WIDTH, INNER]})
        ),
        ["<image>", "<img>", "</img>"],
        SIZES,
        lambda *given: ["<img>", *stretched(48)(*given), "</img>"],
    ),
    "cogvlm": Mmproj(
        GELU | {"projector_type": "cogvlm", "patch_size": 7, "image_size": 28},
        tower(FUSED, 7, 17)
        | {"v.class_embd": [1, WIDTH], "v.boi": [1, 1, TEXT_WIDTH], "v.eoi": [1, 1, TEXT_WIDTH]}
        | within("mm", COGVLM),
        ["<unk>"],
        SIZES,
        stretched(28),
        statistics=CLIP,
    ),
    "yasa2": Mmproj(
        {"projector_type": "yasa2", "patch_size": 2, "image_size": 64, "block_count": 0},
        YASA2,
        ["<REKA_IMG_TOKEN>", "<image>", "</image>"],
        SIZES,
        stretched(64),
        "<REKA_IMG_TOKEN>",
    ),
    "ldp": Mmproj(
        MOBILE | {"projector_type": "ldp"},
        MOBILE_TOWER | within("mm.model", LDP),
        ["<image>"],
        SIZES,
        padded_with_the_mean,
        statistics=CLIP,
    ),
    "ldpv2": Mmproj(
        MOBILE | {"projector_type": "ldpv2"},
        MOBILE_TOWER | within("mm.model", LDP_V2),
        ["<image>"],
        [[72, 96], [150, 61]],
        padded_with_the_mean,
        statistics=CLIP,
    ),
    "adapter": Mmproj(
        GELU | {"projector_type": "adapter", "patch_size": 8, "image_size": 48},
        tower(LAYER, 8, 36) | LAST_NORM | within("adapter", ADAPTER),
        ["<|begin_of_image|>"],
        [[72, 96], [150, 50]],
        lambda image, *_: [ImageOps.pad(image, (48, 48), BICUBIC)],
    ),
    "visionpsy": VISIONPSY,
    "visionpsy_flash": replace(
        VISIONPSY, metadata=VISIONPSY.metadata | {"projector_type": "custom", "preproc_no_upscale": True}
    ),
}
