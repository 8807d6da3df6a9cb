"""Size limits. They bound the work done on any input, so nothing here needs a timeout."""

REPLY_CHARACTERS = 1_000_000
SEARCHED_CHARACTERS = 50_000  # at the end of a reply, once its reasoning blocks are set aside
QUESTION_CHARACTERS = 10_000  # at the end of a question
PASSAGE_CHARACTERS = 2_000  # one sentence, what one marker holds, or a gold
LITERAL_CHARACTERS = 10_000
MARKERS = 20  # the last ones
SENTENCES = 12  # from the end, when no marker says where the answer is
CANDIDATES = 40  # values in one sentence, not counting operands
DIGITS = 1_000  # in a numeral, and as a power of ten
NUMBER_WORDS = 100  # in one number
FORMULA_TOKENS = 400
FORMULA_DEPTH = 30
EXACT_BITS = 12_000  # in any intermediate result; under Python's own limit for printing an int


class LimitExceededError(Exception):
    """The input exceeds a size limit. The grader reports this as a deferral."""
