"""The budget inside SGLang: `SGLANG_PLUGINS=thinkcap sglang serve ... --enable-custom-logit-processor`."""

import os

__all__ = ["register"]


def register() -> None:
    """The entry point. SGLang calls every installed one in each of its processes, so ours waits to be named."""
    if "thinkcap" not in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        return
    try:
        from thinkcap.engines.sglang.hooks import install

        install()
    except Exception as error:
        # SGLang would only log an Exception, then serve with no budget and accept any client's pickle.
        raise SystemExit(f"thinkcap cannot start in this SGLang: {error}") from error
