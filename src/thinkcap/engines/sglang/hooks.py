"""Everything that depends on SGLang's internal names.

They are wrapped directly, because SGLang's hook registry only logs a hook that fails to take.
"""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from thinkcap.core import BudgetError, Machine, ModelError
from thinkcap.engines._shared.plugin import Settings, signed
from thinkcap.engines.sglang.admission import admit, gather_fields
from thinkcap.engines.sglang.processor import Processor

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_PROCESSORS = "sglang.srt.sampling.custom_logit_processor"
_CURE = "install a version that thinkcap supports (1.0), or put `thinkcap serve` in front of this one"


def install() -> None:
    hooks = _Hooks(Settings.from_environment())
    # Without this, a processor is shown neither drafts nor the token that the overlap scheduler still holds.
    _look_up(f"{_PROCESSORS}:CustomLogitProcessor", "supports_uncommitted_output_ids")
    _wrap(_MANAGER, "init_tokenizer_and_processor", hooks.start_manager)
    _wrap(_MANAGER, "generate_request", hooks.generate)
    _wrap(_MANAGER, "_create_tokenized_object", hooks.tokenized)
    _wrap(_SCHEDULER, "init_tokenizer", hooks.start_scheduler)
    _wrap(_PROCESSORS, "_cache_from_str", hooks.load_processor)


class _Hooks:
    """Each takes the function that it wraps, then that function's arguments."""

    _machine: Machine  # It is set in the HTTP process.
    _processor: Processor  # It is set in a scheduler's process.

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def start_manager(self, original: Callable[..., None], manager: Any) -> None:
        original(manager)
        self._machine = self._compile(manager)

    def start_scheduler(self, original: Callable[..., None], scheduler: Any) -> None:
        original(scheduler)
        self._processor = Processor(self._compile(scheduler))

    async def generate(
        self, original: Callable[..., Any], manager: Any, obj: Any, request: Any = None
    ) -> AsyncIterator[Any]:
        if hasattr(obj, "custom_logit_processor"):  # Embedding requests come this way too.
            # Offline calls and WebSockets have no body, and that of a form has been used up.
            is_json = hasattr(request, "body") and "json" in request.headers.get("content-type", "json")
            with signed():
                gather_fields(obj, await request.body() if is_json else b"")
        async with aclosing(original(manager, obj, request)) as outputs:
            async for output in outputs:
                yield output

    def tokenized(self, original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(manager, *args, **kwargs)
        if hasattr(request, "custom_logit_processor"):
            with signed():
                admit(request, self._settings, self._machine, manager.max_req_len - manager.num_reserved_tokens)
        return request

    def load_processor(self, unpickle: Callable[[str], Any], name: str) -> Callable[[], Processor]:
        """Whatever the name, nothing is unpickled."""
        return lambda: self._processor

    def _compile(self, owner: Any) -> Machine:
        options = import_module("sglang.srt.runtime_context").get_exec()
        model = owner.model_config
        with signed():
            if not options.features.enable_custom_logit_processor:
                raise BudgetError("SGLang would never call the plug-in; add --enable-custom-logit-processor")
            if options.dllm.dllm_algorithm is not None:
                raise BudgetError("a diffusion model does not write from left to right; serve it without this plug-in")
            return self._settings.compile(owner.tokenizer, model.hf_eos_token_id, model.vocab_size)


def _look_up(owner: str, name: str) -> Any:
    try:
        return getattr(resolve_name(owner), name)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"it has no {owner}.{name} ({error}); {_CURE}") from error


def _wrap(owner: str, name: str, hook: Callable[..., Any]) -> None:
    original = _look_up(owner, name)
    try:
        inspect.signature(hook).bind(original, *inspect.signature(original).parameters)
    except TypeError as error:
        raise ModelError(f"its {owner}.{name} takes other arguments; {_CURE}") from error
    setattr(resolve_name(owner), name, wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))
