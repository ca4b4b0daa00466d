"""Pictures for a real model to name, and the ways to send them."""

import base64
import io
from functools import cache

from .thinker import changed_copy


def picture(color, size=128):
    """A disc on white, as the base64 of a PNG."""
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", (size, size), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((size // 8, size // 8, 7 * size // 8, 7 * size // 8), fill=color)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def asking(words, *images):
    return [{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": words}]}]


# SmolVLM's own turns, with a thought opened.
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant: <think>\\n' }}{% endif %}"
)
# vLLM and SGLang leave it to the template to place an image among the text.
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
)


@cache
def seer_folder():
    """SmolVLM-256M under that template. It takes an image as one tile, since its usual 17 take minutes on a CPU."""
    template = TEMPLATE.replace("{{ m.content }}", _PARTS)
    changes = {
        "config.json": {"torch_dtype": "float32"},
        "chat_template.json": {"chat_template": template},
        "tokenizer_config.json": {"chat_template": template},
        "preprocessor_config.json": {"do_image_splitting": False, "size": {"longest_edge": 512}},
    }
    return changed_copy("HuggingFaceTB/SmolVLM-256M-Instruct", "seer", changes)
