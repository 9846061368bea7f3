"""The two sides of a comparison, and what becomes of one that either side cannot finish."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.tasks.task import Task
from rbln_cli.verify import measure
from rbln_cli.verify.measure import Case, Check, Limits
from rbln_cli.verify.reference import Reference, ReferenceFailure

Loaded = TypeVar("Loaded", bound=Task[Any], covariant=True)


@dataclass(frozen=True)
class Sides(Generic[Loaded]):
    model: Loaded
    reference: Reference
    adapter: str | None
    lora: Lora | None
    limits: Limits
    notes: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        """Says what was left out, on stderr and in the report."""
        self.notes.append(message)
        self.model.progress.note(message)

    def case(self, name: str, compare: Callable[[], Case]) -> Case:
        """Our side refuses to hand over NaN, which must fail the case and not end the command."""
        try:
            return compare()
        except PromptTooLongError:
            raise
        except RequestError as fault:
            return measure.failed(name, f"the artifact gives no answer: {_cause(fault)}")

    def checks(self, faults: dict[str, Callable[[], str | None]]) -> list[Check]:
        """Each function gives what differs. A check that cannot be made is noted, not passed."""
        found = []
        for name, find_fault in faults.items():
            try:
                found.append(measure.check(name, find_fault()))
            except (PromptTooLongError, ReferenceFailure) as fault:
                self.note(f"Not checked, {name}: {_cause(fault)}")
            except RequestError as fault:
                found.append(measure.check(name, f"the artifact gives no answer: {_cause(fault)}"))
        return found


def _cause(fault: Exception) -> str:
    return str(fault).partition("; ")[0]
