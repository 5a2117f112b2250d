"""Sets the SmolVLM in the folder given to one tile, and saves there a drawing and what transformers makes of it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

folder = Path(sys.argv[1])
settings = folder / "preprocessor_config.json"
settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": {"longest_edge": 512}}))
drawing = Image.new("RGB", (640, 480), "white")
ImageDraw.Draw(drawing).ellipse((170, 90, 470, 390), "red")
drawing.save(folder / "drawing.png")

processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
content = [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]
text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
inputs = processor(text=text, images=[drawing], return_tensors="pt")
with torch.no_grad():
    features = model.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"]).pooler_output
np.savez(folder / "reference.npz", embeddings=torch.cat(list(features)).flatten(0, -2), prompt=inputs["input_ids"][0])
