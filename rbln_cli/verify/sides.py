"""The two sides of a comparison, and what becomes of one that either side cannot finish."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.verify import measure
from rbln_cli.verify.measure import Case, Check, Limits
from rbln_cli.verify.reference import Reference, ReferenceFailure

Loaded = TypeVar("Loaded", bound=LoadedModel[Any], covariant=True)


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
        except RequestError as error:
            return measure.failed(name, f"the artifact gives no answer: {_cause(error)}")

    def checks(self, faults: dict[str, Callable[[], str | None]]) -> list[Check]:
        """Each function gives what differs. A check that cannot be made is noted, not passed."""
        found = []
        for name, find_fault in faults.items():
            try:
                found.append(measure.check(name, find_fault()))
            except (PromptTooLongError, ReferenceFailure) as error:
                self.note(f"Not checked, {name}: {_cause(error)}")
            except RequestError as error:
                found.append(measure.check(name, f"the artifact gives no answer: {_cause(error)}"))
        return found


def _cause(fault: Exception) -> str:
    return str(fault).partition("; ")[0]
