"""`thinkcap run`: one streamed answer under a budget."""

import sys
from typing import Annotated

from typer import Argument, BadParameter, Option

from thinkcap.cli import flags
from thinkcap.core import FormatError, Policy, amount, fit_context, whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"


def run(
    prompt: Annotated[str, Argument(help="The question. Read from standard input if absent or '-'.")] = "-",
    model: Annotated[
        str, Option(help="A Hub id, a GGUF file, or a folder for transformers or ONNX Runtime GenAI.")
    ] = DEFAULT_MODEL,
    budget: Annotated[int | None, Option(help="The most tokens of thought.  [default: all but the answer's]")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens of thought and answer together.")] = 4096,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    as_json: flags.Json = False,
    answer_tokens: flags.AnswerTokens = None,
    message: flags.Message = None,
    window: flags.Window = None,
    loop_rescue: flags.LoopRescue = None,
    confidence_margin: flags.ConfidenceMargin = None,
    think_seconds: flags.ThinkSeconds = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.  [default: the model's own]")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    start: flags.Start = None,
    end: flags.End = None,
    close: flags.Close = None,
) -> None:
    """Ask a reasoning model one question under a thinking budget.

    The first Ctrl-C closes the thought, and the second quits.
    """
    policy = Policy(
        budget,
        answer_tokens,
        message,
        window,
        loop_rescue=loop_rescue is not False,
        confidence_margin=confidence_margin,
    )
    amount("--think-seconds", think_seconds)
    whole_number("--max-tokens", max_tokens, least=1)
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise BadParameter("it must be 0 or more", param_hint="--temperature")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": _read_prompt(prompt)})

    from thinkcap.cli.impatience import impatience
    from thinkcap.cli.screen import open_screen
    from thinkcap.core import Machine, Transcript
    from thinkcap.engines._shared.runner import Sampling
    from thinkcap.engines.runners import load_runner
    from thinkcap.formats.detect import detect, override
    from thinkcap.formats.load import read_model

    given = override(start, end, close)
    detected = detect(read_model(model), given)
    machine = Machine(detected.table, policy)
    if detected.template is None:
        raise FormatError(f"{model} has no chat template; name a chat or instruct model")
    text = detected.template.render(messages, **detected.template.switch.on)

    def room_after(prompt_tokens: int) -> int:
        room = fit_context(max_tokens, prompt_tokens, detected.files.context_tokens) or max_tokens
        machine.check(room)
        return room

    room_after(detected.files.vocabulary.fewest_tokens(text))  # Refuse what we can before any weights are fetched.
    runner = load_runner(model)
    prompt_ids = runner.encode(text)
    room = room_after(len(prompt_ids))
    transcript = Transcript(machine, machine.start(prompt_ids, room))

    with open_screen(transcript, as_json) as show, impatience(transcript, think_seconds) as close_if_due:

        def accept(token: int, hint: int) -> bool:
            show(transcript.append(token, hint))
            close_if_due()
            return not transcript.finished

        sampling = Sampling(temperature=temperature, seed=seed)
        runner.generate(prompt_ids, room, sampling, lambda: machine.directive(transcript.state), accept)
        show(transcript.finish())


def _read_prompt(prompt: str) -> str:
    if prompt == "-":
        if sys.stdin.isatty():
            raise BadParameter("give a question, or pipe one in", param_hint="PROMPT")
        from thinkcap.formats.saved_text import decode_saved

        try:
            prompt = decode_saved(sys.stdin.buffer.read()).strip()
        except ValueError as error:
            raise BadParameter(str(error), param_hint="standard input") from None
    if not prompt.strip():
        raise BadParameter("the question is empty", param_hint="PROMPT")
    return prompt
