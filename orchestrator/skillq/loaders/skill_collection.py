"""Find and load every skill and workflow under some directories. One that fails to load never hides the others."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from skillq.catalog.bundle import IGNORED_NAMES, find_link_problem
from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.loaders import workflow_file
from skillq.loaders.skill_directory import LoadedSkill, find_document_name, load_directory


@dataclass
class SkillCollection:
    skills: list[LoadedSkill] = field(default_factory=list)
    errors: list[Diagnostic] = field(default_factory=list)
    """Why each of the other skills was not loaded."""
    notes: list[Diagnostic] = field(default_factory=list)
    """What was skipped without being an error, such as a second copy of a skill."""
    namespace: str | None = None
    """The prefix that was added to the name of each skill."""

    def add_directory(self, directory: Path, namespace: str | None = None) -> None:
        """Load the skills and workflows in and below `directory`, which may also be one workflow file."""
        root = directory.resolve()
        paths = [directory] if directory.is_file() else self._find_skill_paths(directory, root, inside_skill=False)
        for path in paths:
            try:
                if path.is_file():
                    skill = workflow_file.load_file(path, namespace)
                else:
                    skill = load_directory(path, root, namespace)
            except SkillLoadError as error:
                self.errors.append(error.diagnostic)
                continue
            if skill:
                self.skills.append(skill)

    def qualify_references(self, namespace: str) -> None:
        """Add `namespace` to each reference, in `calls` and in steps, that names a skill of this collection."""
        names = {skill.manifest.name for skill in self.skills}

        def qualify_reference(reference: str) -> str:
            is_in_collection = f"{namespace}.{reference.partition('@')[0]}" in names
            return f"{namespace}.{reference}" if is_in_collection else reference

        for manifest in (skill.manifest for skill in self.skills):
            manifest.calls = [qualify_reference(reference) for reference in manifest.calls]
            for step in manifest.flow.walk_steps() if manifest.flow else ():
                if step.skill:
                    step.skill = qualify_reference(step.skill)
                # Always assign a copy: msgspec omits the default object from JSON, and published digests include it.
                substitute = step.on_failure.use and qualify_reference(step.on_failure.use)
                step.on_failure = msgspec.structs.replace(step.on_failure, use=substitute)

    def resolve_duplicate_names(self) -> None:
        """Keep one of several identical skills. Reject all of several different skills that share a name."""
        skills_by_name: dict[str, list[LoadedSkill]] = defaultdict(list)
        for skill in self.skills:
            skills_by_name[skill.manifest.name].append(skill)
        self.skills = []
        for name, skills in skills_by_name.items():
            first, *others = skills
            # Two functions can have equal manifests and different code, so only skills with a bundle can be copies.
            if all(other.bundle and other.manifest == first.manifest for other in others):
                self.skills.append(first)
                self.notes += [Diagnostic(other.path, f"skipped: an exact copy of {first.path}.") for other in others]
                continue
            for skill in skills:
                other_paths = " and ".join(other.path for other in skills if other is not skill)
                message = f'the name "{name}" is also used by {other_paths}. Rename one.'
                self.errors.append(Diagnostic(skill.path, message))

    def _find_skill_paths(self, directory: Path, root: Path, inside_skill: bool) -> Iterator[Path]:
        """Yield the skill directories and the candidate workflow files in and below `directory`.

        `inside_skill` says that an ancestor is a skill. YAML files in a skill's subdirectories are not workflows.
        """
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            self.errors.append(Diagnostic(str(directory), f"cannot be read: {error.strerror}."))
            return
        names = [entry.name for entry in entries]
        document_name = find_document_name(names)
        if "skillq.toml" in names and not document_name and not inside_skill and directory.resolve() != root:
            if root != get_starters_directory().resolve():  # It holds the project templates of `skillq init`.
                self.notes.append(
                    Diagnostic(str(directory), "skipped: it has a skillq.toml, so it is another project.")
                )
            return

        is_skill = False
        if document_name and (reason := _describe_linked_document(directory / document_name, root)):
            self.notes.append(Diagnostic(str(directory / document_name), f"skipped: {reason}."))
        elif document_name or (not inside_skill and {"run.py", "schema.json"} <= {*names}):
            is_skill = True  # Without a SKILL.md, loading it reports that one is missing.
            yield directory

        for entry in entries:
            if entry.name in IGNORED_NAMES or entry.name == "node_modules":
                continue
            if workflow_file.is_yaml(entry.name) and not inside_skill and entry.is_file(follow_symlinks=False):
                yield Path(entry.path)
            elif not entry.is_symlink():
                if entry.is_dir():
                    yield from self._find_skill_paths(Path(entry.path), root, inside_skill or is_skill)
            elif inside_skill or is_skill or (os.path.isfile(entry) and not workflow_file.is_yaml(entry.name)):
                continue
            elif reason := find_link_problem(Path(entry.path), root):
                # No link is followed. One that stays inside `root` needs no note: the walk reaches its target.
                self.notes.append(Diagnostic(entry.path, f"skipped: {reason}."))


def _describe_linked_document(document: Path, root: Path) -> str | None:
    """Return why a SKILL.md that is a symbolic link does not define a skill, or None if it does.

    Collections link to another skill's SKILL.md to mirror it for other tools, without its scripts.
    """
    if not document.is_symlink():
        return None
    if problem := find_link_problem(document, root):
        return problem
    target = document.resolve()
    if not find_document_name([target.name]):
        return None
    return f"it is a link to the skill in {target.parent.relative_to(root)}"


def load_collection(directories: Iterable[Path], namespace: str | None = None) -> SkillCollection:
    """Load the skills and workflows under `directories`. With `namespace`, each is named NAMESPACE.NAME."""
    collection = SkillCollection(namespace=namespace)
    for directory in directories:
        collection.add_directory(directory, namespace)
    collection.resolve_duplicate_names()
    if namespace:
        collection.qualify_references(namespace)
    return collection


def get_starters_directory() -> Path:
    """Return the directory of the skills that come with skillq: the wheel's copy, or `skills` in a checkout."""
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "starters"
    return installed_directory if installed_directory.is_dir() else package_directory.parents[1] / "skills"
