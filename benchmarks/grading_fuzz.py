"""Fuzz the authority: python benchmarks/grading_fuzz.py [--inputs N] [--seed S]

Each input is fragments that the parsers care about, shuffled or repeated up to the size limits.
It fails on an exception, a span that is not in the reply, or a reject of the gold itself or of an
accepted reply's canonical form. It prints the slowest inputs.
"""

import argparse
import heapq
import time
from collections.abc import Iterator
from random import Random

from voirdire.answers import limits
from voirdire.answers.authority import decide_answer, read_answer
from voirdire.grading.rules import find_grounding

MATHS = r"""
    0 1 7 12 999 1,000 1.000 0,5 3/4 1/0 .5 1e9 9^9 10^{-3} ½ ² ⁻³ ٣ ①  + - * / ^ = < ≥ ≠ ± ! % ° :
    , . ( ) [ ] { } | $ _ & \\ \{ \} x y k e i C f(x)= \pi \infty \frac \frac{1}{2} \sqrt \sqrt[3]
    \log \log_ \sin \tan \ln \exp \binom \cup \in \overline{3} \lfloor \rfloor \text{
    \begin{pmatrix} \end{pmatrix} \circ and or \setminus \mathbb{R} ∛ ∓ != ₂ f(x)
    \hbar \begin{cases}
    mV kJ/mol °C K \mu \Omega ^{-1} / dB eV c \mathrm{~K} 'a' None b' \x [[ (a) ; speed:
"""
PROSE = r"""
    \boxed{ ANSWER: answer is final #### <answer> </answer> "answer": " ' <think> </think> ** ` ~~
    << >> not no, wait maybe about over than so but if oops. Actually, one twenty hundred million
    half third a point of out km hours dollars cents per May 2021 03/04/2021 3:30 pm A (B) yes
    Paris the ответ: не три четверти целых тысяч İ ß ﬁ 😀 ? Q: Step 1.
    Antwort: nicht oder zwölf und réponse pas 答案 是 不是 三 十 万 零 。 、 は 정답 ไม่
    Error: AC ```
"""
GAPS = ["", "", " ", " ", " ", "\n", ". ", "\t", "\x00", "\u0301", "\u00a0"]
GOLDS = ["12", "5 km", "yes", "B", "2021-03-04", "3:30 pm", "x^2+1", "(1, 2]", "1,3", "Paris"]
GOLDS += ["12 V", "300 K", "8.3 J/(mol K)", "'a'", "{'a': [1]}", "A, C", "2 m, 4 s", "x > 1"]


def texts(draw: Random) -> Iterator[str]:
    maths, prose = MATHS.split(), PROSE.split()
    while True:
        fragments = draw.choice([maths, maths, prose, maths + prose])
        count = draw.choice([1, 2, 3, 4, 6, 10, 25])
        text = "".join(draw.choice(fragments) + draw.choice(GAPS) for _ in range(count))
        if count < 5 and draw.random() < 0.05:  # repetition is what makes a pattern backtrack
            size = draw.choice([300, limits.PASSAGE_CHARACTERS - 20, limits.SEARCHED_CHARACTERS])
            text = draw.choice([text, draw.choice(GAPS) or "0"]) * size
            text = draw.choice(maths + prose) + text[:size] + draw.choice(maths + prose)
        yield draw.choice(
            ["{}", "{}", "\\boxed{{{}}}", "ANSWER: {}", "<answer>{}</answer>"]
        ).format(text)


def check(reply: str, gold: str, question: str | None) -> None:
    decision = decide_answer(reply, gold, question=question)
    span = decision.span
    assert span is None or reply[span.start : span.end] == span.text, "a false span"
    if decision.verdict == "accept":
        again = decide_answer(decision.value or "", gold, question=question)
        assert again.verdict != "reject", f"{decision.value} is not the value"
    itself = gold if "\n" in gold.strip() else f"{gold.strip()} ."
    assert decide_answer(itself, gold, question=question).verdict != "reject", (
        "the gold is not itself"
    )
    decide_answer(reply, gold, question=question, require_marker=True)
    read_answer(reply, question=question)
    find_grounding(reply, gold, span=reply[:20], question=question)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = Random(options.seed)
    source = texts(draw)
    timed, failures = [], 0
    for _ in range(options.inputs):
        gold = next(source) if draw.random() < 0.4 else draw.choice(GOLDS)
        case = next(source), gold, next(source) if draw.random() < 0.2 else None
        started = time.process_time()
        try:
            check(*case)
        except Exception as error:
            failures += 1
            print(f"{error!r:.80}: {case!r:.200}")
        timed.append((time.process_time() - started, " | ".join(f"{t!r:.50}" for t in case)))
    for seconds, shown in heapq.nlargest(5, timed):
        print(f"{seconds:.3f} s  {shown}")
    print(f"{options.inputs} inputs, {failures} failures")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
