"""What a branch or an amendment would do, before it takes effect."""

from dataclasses import dataclass
from typing import Any

from tiercel.data.preparation import packed_lengths, source_warnings
from tiercel.data.settings import with_templates
from tiercel.data.tokenizer import Tokenizer
from tiercel.plan.phases import PhasePlan, plan_steps, planned_mixes, rate_jumps
from tiercel.plan.sizes import SourceSize, source_sizes
from tiercel.runs.manifest import Manifest, by_source
from tiercel.spec.history import differences
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import Listed, listed_sources


@dataclass(frozen=True)
class ChangedKey:
    key: str
    before: Any
    after: Any
    from_step: int


@dataclass(frozen=True)
class Preview:
    step: int  # after which the change holds
    keys: list[ChangedKey]
    before: PhasePlan | None  # the phase so far
    after: list[PhasePlan]
    estimated: bool  # a source has not been tokenized yet
    warnings: list[str]


def preview(earlier: JobSpec, spec: JobSpec, step: int, known: Manifest | None, tokenizer: Tokenizer | None) -> Preview:
    """`spec` has been joined to `earlier`. What `known` has of the sources is not looked up."""
    prepared = by_source(known.spec, known.data, "sources") if known else {}
    sizes = {key: SourceSize(source.content, source.tokens, source.packings) for key, source in prepared.items()}

    def is_known(source: Listed) -> bool:
        size = sizes.get(source.key)
        return size is not None and (not size.packings or set(packed_lengths(spec, source)[0]) <= size.packings.keys())

    new = [each for each in listed_sources(spec, "sources") if not is_known(each)]
    found = source_sizes(spec, new, tokenizer, known and with_templates(spec, known.settings))
    sizes |= {each.key: size for each, size in zip(new, found, strict=True)}
    course = spec.course
    mixes, so_far = planned_mixes(course, sizes), course.at(step)
    return Preview(
        step,
        [ChangedKey(*change) for change in differences(earlier, spec, step)],
        plan_steps(course, mixes[so_far.place], sizes, so_far.first_step, step) if step else None,
        [
            plan_steps(course, mix, sizes, max(phase.first_step, step + 1), phase.last_step)
            for phase, mix in zip(course.phases, mixes, strict=True)
            if phase.last_step > step
        ],
        any(size.is_estimate for size in found),
        [*rate_jumps(course, step), *source_warnings(spec, step)],
    )
