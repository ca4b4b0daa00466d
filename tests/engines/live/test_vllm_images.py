"""A real image on vLLM."""

from support.live_gateway import cut_about_an_image, gateway_before_server, metric
from support.pictures import seer_folder
from support.servers import vllm_server

BLOCK_TOKENS = 128  # It caches whole blocks only, so the prompt must fill one.
PREAMBLE = "I am writing a book for children, and I need a few plain words to go beside each of its pictures. " * 2


def test_a_thought_about_an_image_is_cut_and_the_image_is_read_once():
    with vllm_server("--reasoning-parser", "olmo3", model=seer_folder()) as url, gateway_before_server(url) as running:
        assert cut_about_an_image(running, PREAMBLE) == "chat"
        assert metric(url, "vllm:prefix_cache_hits_total") == BLOCK_TOKENS  # No probe is long enough to be cached.
