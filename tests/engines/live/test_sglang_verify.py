"""The conformance cases through SGLang's own code for verifying drafts, which a server on a CPU cannot reach."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.sampling.host_verify_tree import HostVerifyTree
from sglang.srt.sampling.sampling_batch_info import ProcessorRows, SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.sampling_pipeline import VerifyStep

from support.cases import CASES, PLUG_IN_CASES
from support.fakes.sglang import Server, installed, stand_in
from support.plugins import rambler, request_fields
from support.script import run_on

DRAFTS = 3
# The links of `Server.draft_tree`: a root whose children are a decoy and the head of a chain.
FIRST_CHILD, NEXT_SIBLING = [1, -1, 3, 4, -1], [-1, 2, -1, -1, -1]


class Verifier(Server):
    def process(self, logits, trees):
        engaged = [row for row, request in enumerate(self.requests) if request.custom_logit_processor]
        info = SamplingBatchInfo(vocab_size=logits.shape[1], device="cpu")
        info.facts = SamplingFacts(custom_logit_processor=bool(engaged))
        info.custom_params = [request.params for request in self.requests]
        processor = self.load_processor("thinkcap")()
        info.custom_logit_processors = [
            ProcessorRows(processor=processor, rows_host=engaged, rows=torch.tensor(engaged))
        ]
        tree = HostVerifyTree.from_host(
            torch.tensor([FIRST_CHILD] * len(trees)),
            torch.tensor([NEXT_SIBLING] * len(trees)),
            torch.tensor([[path[-1] if path else 0 for path in paths] for paths in trees]),
        )
        batch = SimpleNamespace(sampling_info=info, reqs=self.requests, forward_mode=ForwardMode.TARGET_VERIFY)
        step = VerifyStep(batch=batch, rows=SimpleNamespace(width=len(FIRST_CHILD)), watermark=None)
        pending = {request: request.pending for request in self.requests}
        step.adjust(LogitsProcessorOutput(next_token_logits=logits), host_tree=tree, barrier=lambda: pending)


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("name", PLUG_IN_CASES)
def test_a_case_beside_other_requests(name, backend):
    case = CASES[name]
    tokenizer, prompt, script, budget, max_tokens = case.arguments()
    if backend == "triton" and len(tokenizer.encode(case.expected)) > 40:
        pytest.skip("too long for Triton's interpreter")
    options = dict(case.options)
    with installed(stand_in(tokenizer), message=options.pop("message", None), backend=backend) as srt:
        sglang = Verifier(srt, DRAFTS, device="cpu")
        bystander = sglang.admit(prompt, rambler(tokenizer), max_tokens=9)
        sglang.admit(prompt, script, max_tokens, custom_params=request_fields(budget, **options))
        sglang.run()

    assert script.text == case.expected
    assert bystander.script.text == run_on(9)
