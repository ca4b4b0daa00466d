"""Markers to look for in a vocabulary when the model's own files do not declare them."""

from thinkcap.formats.probing import Block

BLOCKS = (
    Block("<think>", "</think>"),
    Block("[THINK]", "[/THINK]", "[/THINK]"),
    Block("<seed:think>", "</seed:think>"),
    Block("<mm:think>", "</mm:think>"),
    Block("<ernie:think>", "</ernie:think>"),
    Block("◁think▷", "◁/think▷"),
    Block("<|START_THINKING|>", "<|END_THINKING|>"),
    Block("<|inner_prefix|>", "<|inner_suffix|>"),
    Block("<|begin_of_thought|>", "<|end_of_thought|>"),
    Block("<|channel>thought", "<channel|>", "\n<channel|>"),
    Block("<|channel|>analysis<|message|>", "<|end|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)

TOOL_OPENERS = (
    "<tool_call>",
    "<|tool_call|>",
    "<|tool_call>",
    "[TOOL_CALLS]",
    "<|tool_calls_section_begin|>",
    "<｜tool▁calls▁begin｜>",
)
