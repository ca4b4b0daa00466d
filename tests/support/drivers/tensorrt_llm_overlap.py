from functools import partial

from . import tensorrt_llm

play = partial(tensorrt_llm.play, overlap=True)
