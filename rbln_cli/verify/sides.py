"""The two sides of a comparison: the artifact ("ours") and the reference ("theirs")."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rbln_cli.artifact.lora import Lora
from rbln_cli.errors import PromptTooLongError, RequestError
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.verify import measure
from rbln_cli.verify.errors import ReferenceFailure
from rbln_cli.verify.measure import Case, Check, Limits
from rbln_cli.verify.reference import Reference

ModelT = TypeVar("ModelT", bound=LoadedModel[Any], covariant=True)


@dataclass(frozen=True)
class Sides(Generic[ModelT]):
    model: ModelT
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
        """The artifact raises on NaN, which must fail the case and not end the command."""
        try:
            return compare()
        except PromptTooLongError:
            raise
        except RequestError as error:
            return measure.failed(name, f"the artifact gives no answer: {_cause(error)}")

    def checks(self, faults: dict[str, Callable[[], str | None]]) -> list[Check]:
        """Each function returns a fault or None. A check that cannot run is noted, not passed."""
        checks = []
        for name, find_fault in faults.items():
            try:
                checks.append(measure.check(name, find_fault()))
            except (PromptTooLongError, ReferenceFailure) as error:
                self.note(f"Not checked, {name}: {_cause(error)}")
            except RequestError as error:
                checks.append(measure.check(name, f"the artifact gives no answer: {_cause(error)}"))
        return checks


def _cause(error: Exception) -> str:
    """The message without its advice."""
    return str(error).partition("; ")[0]
