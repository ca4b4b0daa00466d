from functools import partial

from . import onnxruntime_genai

play = partial(onnxruntime_genai.play, ngram_size=2)
