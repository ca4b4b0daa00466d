"""`thinkcap run` picks its engine from the model's files. The engines are stand-ins."""

import shutil
import subprocess
import sys

import pytest

from thinkcap import BudgetError, ModelError
from thinkcap.core import LEAVE_ALONE, Machine, Policy, Transcript
from thinkcap.formats.detect import detect
from thinkcap.formats.load import read_model
from thinkcap.upstreams.embedded.runner import Sampling, load_runner

from support.cases import ANSWER, ENDLESS
from support.fakes import llama_cpp, scores_after
from support.fakes import onnxruntime_genai as og
from support.script import Script
from support.toy import prompt_ids, toy_folder, toy_tokenizer

TOKENIZER = toy_tokenizer("pre_opened")
PROMPT = prompt_ids(TOKENIZER)
SCRIPT = Script(TOKENIZER, " so we<|im_end|>" + ENDLESS, ANSWER)


@pytest.fixture
def gguf():
    def load(path, n_ctx, **_):
        if n_ctx > 100_000:
            raise ValueError("Failed to create llama_context")
        llm = llama_cpp.Llama(TOKENIZER, n_ctx)
        llm.script = SCRIPT
        return llm

    with llama_cpp.library(Llama=load):
        yield str(llama_cpp.gguf_of(TOKENIZER))


@pytest.fixture
def onnx_files(tmp_path):
    shutil.copytree(toy_folder("pre_opened"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "genai_config.json").write_text("{}")
    return str(tmp_path)


@pytest.fixture
def onnx(onnx_files, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    model = og.Model(lambda _, tokens: scores_after(SCRIPT, tokens[len(PROMPT) :]), [TOKENIZER.eos_token_id], None)
    with og.library(model):
        yield onnx_files


@pytest.mark.parametrize("engine", ["gguf", "onnx"])
@pytest.mark.parametrize(("max_tokens", "finish_reason"), [(20_000, "stop"), (5, "length")])
def test_a_runner_steers_and_stops(engine, max_tokens, finish_reason, request):
    model = request.getfixturevalue(engine)
    machine, runner = Machine(detect(read_model(model)).table, Policy(5)), load_runner(model)
    transcript = Transcript(machine, machine.start(PROMPT))

    def accept(token, hint):
        transcript.append(token, hint)
        return not transcript.finished

    prompt = runner.encode(TOKENIZER.decode(PROMPT))
    runner.generate(
        prompt, max_tokens, Sampling(temperature=0, seed=-1), lambda: machine.directive(transcript.state), accept
    )
    response = transcript.response()
    assert (response.content, response.report.closed_by, response.finish_reason) == ("42", "eos", finish_reason)


def test_a_context_that_does_not_fit_harms_no_later_request(gguf):
    runner, tokens = load_runner(gguf), []
    with pytest.raises(ModelError, match="fits in memory"):
        runner.generate(PROMPT, 10**6, Sampling(), lambda: LEAVE_ALONE, lambda *_: True)
    runner.generate(PROMPT, 2, Sampling(), lambda: LEAVE_ALONE, lambda token, _: not tokens.append(token))
    assert TOKENIZER.decode(tokens) == " so we"


def test_an_interrupt_inside_the_c_callback_is_not_lost(gguf):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_runner(gguf).generate(PROMPT, 9, Sampling(), interrupted, lambda *_: True)


def test_a_sampling_option_that_the_engine_lacks_is_refused(onnx):
    with pytest.raises(BudgetError, match="min_p"):
        load_runner(onnx).generate(PROMPT, 9, Sampling(min_p=0.1), lambda: LEAVE_ALONE, lambda *_: True)


def test_a_missing_engine_gets_its_install_command(onnx_files, monkeypatch):
    monkeypatch.setattr("thinkcap.engines._shared.extras.find_spec", lambda module: None)
    for model, extra in ((llama_cpp.gguf_of(TOKENIZER), "llama-cpp"), (onnx_files, "onnxruntime-genai")):
        with pytest.raises(ModelError, match=rf"pip install '\.\[{extra}\]'"):
            load_runner(str(model))


def test_these_adapters_import_no_engine():
    names = "llama_cpp", "mlx", "onnxruntime_genai"
    imports = "import thinkcap.upstreams.embedded.upstream" + "".join(f", thinkcap.engines.{name}" for name in names)
    subprocess.run(
        [sys.executable, "-c", f"{imports}; import sys; assert not {{*{names}, 'torch'}} & sys.modules.keys()"],
        check=True,
    )
