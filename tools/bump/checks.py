"""The steps that judge a candidate. Each adds its findings to the report."""

import sys
from dataclasses import dataclass
from pathlib import Path

import genai_ops
from genai_ops.cli.output import progress
from tools import amd_kernels, nvidia_kernels, probe
from tools.bump import exclusions, headers, machine_code, numerics
from tools.bump.library import CK, Refusal, Tile
from tools.bump.report import BuildError, Report
from tools.bump.side import Side
from tools.tables import why_excluded

BENCHMARK = (
    "--op=f8f8bf16_rowwise,f8f8bf16_groupwise,bf16bf16bf16,f8f8bf16_rowwise_grouped_stacked",
    "--shapes=16x4096x4096,128x4096x4096,4096x4096x4096",
)


def _instance_of(target: str, instances: list[str]) -> str | None:
    """The one that a target of the build belongs to."""
    path = Path(target)
    architecture = "sm_90a" if path.parent.name == "cuda" else path.parent.name
    name = f"{architecture}/{path.name.partition('.')[0]}"
    return name if name in instances else None


@dataclass
class Checks:
    old: Side
    new: Side
    rows: dict[str, Tile]
    report: Report

    def __post_init__(self) -> None:
        self.library, self.sides = self.old.library, {"old": self.old, "new": self.new}
        ours = self.old.root / self.library.folder
        self.headers = [headers.reached(ours, side.tree) for side in (self.old, self.new)]
        self.report.headers = headers.changes(*self.headers)
        has_a_gpu = self.library.name in genai_ops.backends()
        self.gpus = [self.library.name] if has_a_gpu and not self.report.only else []

    def _errors(self, side: Side, failures: dict[str, str]) -> list[BuildError]:
        grouped: dict[str, BuildError] = {}
        for target, output in sorted(failures.items()):
            error = headers.first_error(output, side.source, side.tree / "include", side.build)
            if error not in grouped:
                cause = headers.probable_cause(error, self.headers[0], self.headers[1], side.tree)
                grouped[error] = BuildError([], error, cause)
            grouped[error].targets.append(_instance_of(target, side.instances) or target)
        return list(grouped.values())

    def probe(self) -> None:
        folder = self.library.folder
        with progress("2/6 Probing both trees") as update:
            for done, (name, side) in enumerate(self.sides.items(), 1):
                if side is self.new or not side.adopt_the_checkouts_build():
                    side.configure()
                header = side.build / folder / f"include/{self.library.name}_features.h"
                self.report.probes[name] = probe.answers(header, side.source / folder / "probes")
                update(done, 2)

    def compile_the_candidate(
        self, excluded_before: dict[str, str], allowed: dict[str, str]
    ) -> None:
        """Every instance is tried, excluded or not."""
        report, tried = self.report, self.new.instances
        with progress(f"3/6 Compiling {len(tried)} instances") as update:
            failures = self.new.compile(update)
        report.errors = self._errors(self.new, failures)
        failed = sorted({name for target in failures if (name := _instance_of(target, tried))})
        built = [name for name in tried if name not in failed]
        report.tried, report.built = len(tried), len(built)
        report.excluded = exclusions.still_needed(excluded_before | allowed, tried, failed)
        report.readded = [name for name in built if why_excluded(name, excluded_before)]
        if self.library is CK:
            report.lacking = exclusions.lacking_ops(self.rows, tried, built)
        if unexcused := [name for name in failed if not why_excluded(name, report.excluded)]:
            report.problems.append(
                f"Instances that do not compile: {len(unexcused)}. "
                f"Teach {self.library.name}_compat.h or the family's header the change, "
                f"or pass --exclude '{unexcused[0]}=REASON'."
            )
        elif not built:
            report.problems.append("No instance is left.")
        elif not report.only:
            report.problems += exclusions.lost_last_resorts(self.rows, built)
        if failures and not report.problems:
            self.new.choose(built)
            self.new.configure()
            with progress("    Linking without the excluded ones") as update:
                errors = self._errors(self.new, self.new.compile(update))
            report.errors += [each for each in errors if each not in report.errors]
            report.problems += [f"{each.targets[0]} does not build." for each in errors]

    def compile_the_pin(self) -> None:
        """Unless the checkout's own build serves."""
        if self.old.build.is_relative_to(self.old.folder) and self.old.instances:
            with progress("    Compiling the old pin, since `make setup` has not") as update:
                errors = self._errors(self.old, self.old.compile(update))
            if errors:
                first = errors[0]
                raise Refusal(f"{first.targets[0]} does not build on the old pin: {first.error}")

    def check_numerics(self) -> None:
        report = self.report
        for name, side in self.sides.items():
            side.gather()
            if not side.instances:
                continue
            backends = [self.library.simulators[each] for each in side.architectures] + self.gpus
            report.backends = sorted({*report.backends, *backends})
            with progress(f"4/6 Testing the {name} pin") as update:
                report.tests[name] = numerics.run_tests(side, backends, not report.only, update)
        if report.tests["new"].failures:
            report.problems.append("Tests fail on the new pin.")
        # Where one side excludes an instance, what it falls back on gives its users' outputs.
        common = set(self.old.architectures) & set(self.new.architectures)
        instances = [name for name in self.rows if name.partition("/")[0] in common]
        if report.only:
            instances = [name for name in self.new.instances if name in self.old.instances]
        before, after = (numerics.outputs_of(side, instances) for side in self.sides.values())
        report.bits = [
            numerics.difference(name, before[name], after[name]) for name in before if name in after
        ]
        if len(report.bits) < len(instances):
            report.problems.append(
                "An instance crashes on random operands; log.txt has its last words."
            )

    def check_machine_code(self) -> None:
        with progress("5/6 Reading the machine code") as update:
            for done, (name, side) in enumerate(self.sides.items(), 1):
                self.report.machine_code[name] = {
                    each: machine_code.figures_of(
                        side.build / self.library.code_object(each),
                        each.partition("/")[0],
                        self.rows[each],
                    )
                    for each in side.instances
                }
                update(done, 2)
        build, source = self.new.build, self.new.source
        for architecture in self.new.architectures:  # What `make kernels` would refuse.
            if self.library is CK:
                usages = amd_kernels.linked_usage(build, architecture)
                found = amd_kernels.problems(usages, architecture, source)
            else:
                found = nvidia_kernels.problems(nvidia_kernels.linked_usage(build), source)
            self.report.problems += [f"{architecture}/{problem}" for problem in found]

    def benchmark(self) -> None:
        for backend in self.gpus:
            print("    Timing both pins on the GPU", file=sys.stderr)
            compare = (sys.executable, "-m", "genai_ops.cli", "compare", "--paired")
            arguments = (self.old.python(), self.new.python(), f"--backend={backend}", *BENCHMARK)
            self.report.benchmark = self.new.run(*compare, *arguments)
            if self.new.status:
                what = "shows a regression" if self.new.status == 1 else "does not run"
                self.report.problems.append(f"The paired benchmark {what}.")
