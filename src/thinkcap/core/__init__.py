"""The rule, written once, with no I/O, clock, torch or engine. docs/design.md explains it.

Other packages import from here, never from the modules inside.
"""

from thinkcap.core.directive import CONFIDENT, LEAVE_ALONE, NO_HINT, WANTED_EOS, Directive, Penalty, is_confident
from thinkcap.core.errors import (
    BudgetError,
    ContextError,
    Fault,
    FormatError,
    MissingExtraError,
    ModelError,
    RequestError,
    ThinkcapError,
    ToolCallError,
    UnknownModelError,
    UpstreamError,
    refusal,
)
from thinkcap.core.hesitation import check_hesitation_words, hesitation_ids
from thinkcap.core.landing import Landing
from thinkcap.core.loops import LoopDetector
from thinkcap.core.machine import Machine, State
from thinkcap.core.markers import Markers
from thinkcap.core.options import Feature, Option
from thinkcap.core.parse_state import IN_BLOCK, ParseState, Phase
from thinkcap.core.patterns import find, unfinished
from thinkcap.core.policy import (
    DEFAULT_BREVITY,
    OPTIONS,
    Keywords,
    Policy,
    fit_context,
    fit_declared_context,
    pick_options,
    resolve,
    unsupported,
)
from thinkcap.core.report import OWN_ENDINGS, Candidate, ClosedBy, FinishReason, Mode, Report, Response, Token
from thinkcap.core.steering import MAX_CHAR_TOKENS
from thinkcap.core.stepper import Cursor, Stepper
from thinkcap.core.table import Table
from thinkcap.core.text_thought import TextThought
from thinkcap.core.transcript import Delta, Transcript
from thinkcap.core.trials import (
    DEFAULT_TRIAL_EVERY,
    DEFAULT_TRIAL_TEXT,
    TRIAL_TOKENS,
    TrialPoints,
    TrialRule,
    TrialToken,
)
from thinkcap.core.values import UNLIMITED, amount, near_miss, whole_number
from thinkcap.core.vocabulary import Vocabulary

__all__ = [
    "CONFIDENT",
    "DEFAULT_BREVITY",
    "DEFAULT_TRIAL_EVERY",
    "DEFAULT_TRIAL_TEXT",
    "IN_BLOCK",
    "LEAVE_ALONE",
    "MAX_CHAR_TOKENS",
    "NO_HINT",
    "OPTIONS",
    "OWN_ENDINGS",
    "TRIAL_TOKENS",
    "UNLIMITED",
    "WANTED_EOS",
    "BudgetError",
    "Candidate",
    "ClosedBy",
    "ContextError",
    "Cursor",
    "Delta",
    "Directive",
    "Fault",
    "Feature",
    "FinishReason",
    "FormatError",
    "Keywords",
    "Landing",
    "LoopDetector",
    "Machine",
    "Markers",
    "MissingExtraError",
    "Mode",
    "ModelError",
    "Option",
    "ParseState",
    "Penalty",
    "Phase",
    "Policy",
    "Report",
    "RequestError",
    "Response",
    "State",
    "Stepper",
    "Table",
    "TextThought",
    "ThinkcapError",
    "Token",
    "ToolCallError",
    "Transcript",
    "TrialPoints",
    "TrialRule",
    "TrialToken",
    "UnknownModelError",
    "UpstreamError",
    "Vocabulary",
    "amount",
    "check_hesitation_words",
    "find",
    "fit_context",
    "fit_declared_context",
    "hesitation_ids",
    "is_confident",
    "near_miss",
    "pick_options",
    "refusal",
    "resolve",
    "unfinished",
    "unsupported",
    "whole_number",
]
