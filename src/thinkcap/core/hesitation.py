"""The words with which a thought turns back on itself, and the tokens that spell them."""

from thinkcap.core.errors import BudgetError
from thinkcap.core.options import items_of
from thinkcap.core.vocabulary import Vocabulary

# With their capitals they begin a sentence, so `wait()` and "all but one" are left alone.
DEFAULT_WORDS = "Wait, Hmm, Alternatively, But, However, Actually, Maybe, Perhaps"


def tokens_of(vocabulary: Vocabulary, word: str) -> set[int]:
    """Only whole words count, since the first token of a longer one begins other words too."""
    spellings = (space + each for space in ("", " ") for each in (word, word[0].upper() + word[1:]))
    found = (vocabulary.token(each.encode(errors="replace")) for each in spellings)
    return {token for token in found if token is not None}


def hesitation_ids(vocabulary: Vocabulary, listed: str | None) -> tuple[int, ...]:
    words = items_of(listed or DEFAULT_WORDS)
    return tuple(sorted({token for word in words for token in tokens_of(vocabulary, word)}))


def check_hesitation_words(vocabulary: Vocabulary, listed: str | None) -> None:
    """A user's own words must all have tokens, and of the default ones any."""
    if missing := [word for word in items_of(listed or "") if not tokens_of(vocabulary, word)]:
        raise BudgetError(
            f"hesitation_words holds {missing[0]!r:.100}, which is not one token of this model; "
            "leave it out, and put commas between the words"
        )
    if not hesitation_ids(vocabulary, listed):
        raise BudgetError("hesitation_penalty finds none of its words among this model's tokens; give hesitation_words")
