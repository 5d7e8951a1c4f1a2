"""Post-training SmolLM2 on two ranks: CHATS=FILE python -m benchmarks.post_training [CASE...]

A pair's rejected answer is the next chat's. Without CHATS, the chats are made up from Python's manual.
"""

from functools import partial

from benchmarks.post_training.cases import first_output, fits, muon, race
from benchmarks.report import report

if __name__ == "__main__":
    cases = {"sft": partial(race, "SFT"), "dpo": partial(race, "DPO")}
    report(cases | {case.__name__: case for case in (fits, muon, first_output)})
