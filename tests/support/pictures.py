"""Pictures for a real model to name, and the ways to send them."""

import base64
import io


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
