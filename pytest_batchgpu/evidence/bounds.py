"""The most harm that the evidence of a run or a night leaves possible."""

from msgspec import Struct

from pytest_batchgpu import units


class Bounds(Struct):
    """Each holds at 95% confidence. None was not measured."""

    accuracy_drop: float | None = None
    bad_records: float | None = None

    def in_words(self, *, has_gold: bool) -> str:
        shown = []
        missing = []
        if self.accuracy_drop is not None:
            shown.append(f"accuracy fell by at most {units.points(self.accuracy_drop)}")
        elif has_gold:
            missing.append("a drop in accuracy")
        if self.bad_records is not None:
            share = units.at_most(self.bad_records)
            shown.append(f"the load swapped, corrupted or looped at most {share} of records")
        else:
            missing.append("swapped or corrupt records")
        sentences = [f"With 95% confidence, {', and '.join(shown)}."] if shown else []
        sentences += [f"Nothing bounds {', or '.join(missing)}."] if missing else []
        return " ".join(sentences)
