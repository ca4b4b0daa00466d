"""A real image on SGLang. It runs this model through transformers, and turns its prefix cache off for that."""

from support.live_gateway import cut_about_an_image, gateway_before_server
from support.pictures import seer_folder
from support.servers import sglang_server


def test_a_thought_about_an_image_is_cut():
    with (
        sglang_server("--reasoning-parser", "qwen3", model=seer_folder()) as url,
        gateway_before_server(url) as running,
    ):
        assert cut_about_an_image(running) == "chat"
