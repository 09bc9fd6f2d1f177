"""Which files are left alone and which options the others get: the rules and the user together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from ..errors import KpacError
from ..names import printable
from ..options import Options
from . import builtin
from .builtin import Candidate, LeftAlone, Rule
from .paths import PathRule, matches


@dataclass(frozen=True)
class Rules:
    """The built-in rules with the user's changes."""

    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    """Globs of files to harden whatever `exclude` and the optional rules say."""
    ignore: frozenset[str] = frozenset()
    """Optional rules to switch off."""
    by_path: tuple[PathRule, ...] = ()
    """The later ones win, and all win over the above."""
    only: tuple[str, ...] | None = None
    """Globs of the only ELF files to look at, for work that concerns a few."""
    around: frozenset[PathRule] = frozenset()
    """Those that match a container around this level."""
    meanings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The patterns that a glob stands for at one level. globs.py sets this and the next two."""
    near: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For an --exclude that matches nothing, the patterns of the files that it nearly names."""
    matched: frozenset[str] = frozenset()
    """The globs that match something at this level, or at one around it."""

    @property
    def globs(self) -> tuple[str, ...]:
        paths = (glob for rule in self.by_path for glob in rule.paths)
        return tuple(dict.fromkeys((*self.exclude, *self.include, *paths)))

    @property
    def excluding(self) -> set[str]:
        """The globs that leave files alone."""
        return {*self.exclude, *(glob for r in self.by_path if r.excludes for glob in r.paths)}

    def inside(self, names: Sequence[str]) -> Rules:
        """The rules for what a container of these names holds."""
        return replace(self, around=self.around | set(self._matching(names)))

    def options_for(self, names: Sequence[str], options: Options) -> tuple[Options, list[PathRule]]:
        """A file's own options, and the rules that have made them so."""
        matching = self.inside(names).around
        rules, values = [rule for rule in self.by_path if rule in matching], asdict(options)
        for rule in rules:
            values = rule.applied(values)
        try:
            return Options(**values), rules
        except ValueError as error:
            places = " and ".join(rule.where for rule in rules)
            raise KpacError(f"under {places}, {error}", "mend the policy") from None

    def _matching(self, names: Sequence[str]) -> list[PathRule]:
        return [r for r in self.by_path if any(self._matches(names, glob) for glob in r.paths)]

    def _last_word(self, names: Sequence[str]) -> PathRule | None:
        """The last rule that says whether the file is left alone."""
        return next((r for r in self._matching(names)[::-1] if r.excludes is not None), None)

    def judge_by_name(self, file: Candidate) -> LeftAlone | None:
        """The first rule that leaves an ELF file alone, of those that read only its head."""
        return (
            builtin.other_machine(file.head)
            or self._passed_over(file.names)
            or self.excluded(file.names)
            or self._first(file.names, builtin.by_name(file))
            or builtin.unsupported(file.head)
            or self._doubt(file.names)
        )

    def judge_by_contents(self, file: Candidate) -> LeftAlone | None:
        """The first of the remaining rules. They read its ends, and seldom all of it."""
        found, without_code = builtin.by_contents(file)
        return self._first(file.names, found) or without_code

    def judge_container(self, file: Candidate, may_hold_a_system: bool) -> LeftAlone | None:
        """Why a container is not even opened. The user's wish and its place excuse it at a gate."""
        found = builtin.of_container(file, may_hold_a_system)
        return (
            self.excluded(file.names) or self._first(file.names, found) or self._doubt(file.names)
        )

    def hold(self, file: Candidate) -> LeftAlone | None:
        """Why a container must not change, going by what lies around it."""
        why = self._first(file.names, builtin.holding(file))
        if why is None:
            return None
        text = f"{why.text}; --ignore-rule {why.rule} hardens it all the same"
        return LeftAlone(why.rule, text, unopened=True)

    def excluded(self, names: Sequence[str]) -> LeftAlone | None:
        if rule := self._last_word(names):
            text = f"excluded by the policy: {rule.reason}"
            return LeftAlone(Rule.EXCLUDED, text) if rule.excludes else None
        for glob in self.exclude:
            if self._matches(names, glob) and not self._includes(names):
                return LeftAlone(Rule.EXCLUDED, f"matches --exclude {printable(glob)}")
        return None

    def applies(self, names: Sequence[str], why: LeftAlone) -> bool:
        """Whether the user has left an optional rule in force for this file."""
        return why.rule not in self.ignore and not self._includes(names)

    def _passed_over(self, names: Sequence[str]) -> LeftAlone | None:
        if self.only is None or any(matches(n, glob, False) for n in names for glob in self.only):
            return None
        return LeftAlone(Rule.EXCLUDED, "not among the files that are asked for")

    def _includes(self, names: Sequence[str]) -> bool:
        if (rule := self._last_word(names)) and (rule.includes or rule.excludes):
            return rule.includes
        return any(self._matches(names, glob) for glob in self.include)

    def _matches(self, names: Sequence[str], glob: str) -> bool:
        return any(
            matches(name, each) for name in names for each in self.meanings.get(glob, [glob])
        )

    def _doubt(self, names: Sequence[str]) -> LeftAlone | None:
        for glob, patterns in self.near.items():
            for name in () if self._includes(names) else names:
                if any(matches(name, each, or_above=False) for each in patterns):
                    text = (
                        f"--exclude {printable(glob)} matches nothing, and may mean this file; "
                        f"name it as /{printable(name)} in --exclude or --include"
                    )
                    return LeftAlone(Rule.EXCLUDED, text, unopened=True)
        return None

    def _first(self, names: Sequence[str], found: Iterable[LeftAlone]) -> LeftAlone | None:
        return next((each for each in found if self.applies(names, each)), None)
