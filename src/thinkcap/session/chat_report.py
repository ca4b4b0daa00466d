"""The report on a choice that a chat route wrote, from what the upstream said and what was seen."""

from dataclasses import replace

from thinkcap.chat.generation import ChatWay
from thinkcap.core import MAX_CHAR_TOKENS, ClosedBy, Report, TextThought
from thinkcap.models.model import Model
from thinkcap.session.chat_output import ChatOutput
from thinkcap.session.plan import Plan

OVERRUN = 64  # Tokens by which a thought may pass the budget before that is taken not to have been kept.


def chat_report(model: Model, plan: Plan | None, way: ChatWay, out: ChatOutput, rule: TextThought | None) -> Report:
    stated = out.calls[0].reasoning_tokens if len(out.calls) == 1 else None
    if rule:
        tokens = rule.tokens + (out.hidden_tokens if out.hidden_tokens > OVERRUN else 0)
    else:
        tokens = model.count(out.thought.strip()) if model.has_vocabulary else out.thought_tokens
    if stated:  # SGLang counts the end marker too, and our spelling can be a token longer than the model's.
        tokens = min(stated, tokens or stated) if model.has_vocabulary else stated
    estimated = bool(tokens) and not (stated or model.has_vocabulary)
    report = Report(None, None, tokens, None, None, None, way.mode, estimated=estimated)
    if plan is None:
        return report
    machine, policy = plan.machine, plan.machine.policy
    state = machine.start([], plan.request.max_tokens)
    closed_by: ClosedBy | None = "model" if tokens and out.has_answered else None
    report = replace(report, requested_budget=policy.budget, closed_by=closed_by)
    if not (rule or way.budget.holds):
        return report
    if tokens > state.budget + OVERRUN:
        return replace(report, mode="none")
    if rule:
        closed_by = rule.closed_by or closed_by
    elif closed_by:  # The upstream does not say why it closed, so a thought that ends at the budget is taken as cut.
        early = max(policy.landing_window(state.budget), MAX_CHAR_TOKENS)
        late = MAX_CHAR_TOKENS + model.count(policy.message or "")
        closed_by = state.cause if -early < tokens - state.budget <= late else closed_by
    return replace(report, budget=machine.report(state).budget, closed_by=closed_by)
