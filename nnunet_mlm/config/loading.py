"""Reads recipe files."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nnunet_mlm.config.parsing import read_yaml
from nnunet_mlm.config.schema import Recipe
from nnunet_mlm.errors import InputError
from nnunet_mlm.migrations.recipes import migrate_recipe

DEFAULT_RECIPE = "default"
_MAX_EXTENDS_DEPTH = 16

# A wheel holds the recipes inside the package, a checkout beside it.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RECIPE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "plans" if (_PACKAGE_DIRECTORY / "plans").is_dir() else _PACKAGE_DIRECTORY.parent / "plans"
)


def load_recipe(
    recipe: str | Path | None = None,
    *,
    prior_steps: int | None = None,
    adaptation_steps: int | None = None,
    seed: int | None = None,
    default: str = DEFAULT_RECIPE,
) -> Recipe:
    """Load and validate a recipe, with its `extends` chain merged.

    Args:
        recipe: A built-in recipe's name or a YAML file's path. None selects `DEFAULT_RECIPE`.
        prior_steps: Overrides `prior.steps`.
        adaptation_steps: Overrides `adaptation.steps`.
        seed: Overrides `seed`.
        default: The built-in recipe that the name `default` stands for.

    Raises:
        InputError: If a file is missing or invalid.
    """
    path = _find_recipe(recipe or DEFAULT_RECIPE, Path(), default)
    content = _read_recipe(path, (), default)
    for section, steps in (("prior", prior_steps), ("adaptation", adaptation_steps)):
        if steps is not None:
            content = _merge_recipes(content, {section: {"steps": steps}})
    if seed is not None:
        content["seed"] = seed
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        raise InputError(f"Recipe {path}: {problems}. docs/recipes.md lists the keys and their ranges.") from None


def _find_recipe(recipe: str | Path, directory: Path, default: str) -> Path:
    built_in_paths = {path.stem: path for path in sorted(_RECIPE_DIRECTORY.glob("*.yaml"))}
    path = built_in_paths.get(default if str(recipe) == DEFAULT_RECIPE else str(recipe), directory / recipe)
    if not path.is_file():
        raise InputError(f"There is no recipe {recipe}. Give a YAML file or one of: {', '.join(built_in_paths)}.")
    return path.resolve()


def _read_recipe(path: Path, descendants: tuple[Path, ...], default: str) -> dict[str, Any]:
    if path in descendants:
        raise InputError(f"Recipe {path} extends itself. Make it extend a built-in recipe.")
    if len(descendants) > _MAX_EXTENDS_DEPTH:
        raise InputError(
            f"Recipe {descendants[0]}: its `extends` chain exceeds the limit of {_MAX_EXTENDS_DEPTH} files. "
            "Merge some of them."
        )
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"Recipe {path} holds no settings. Start it with a line such as `extends: paper`.")
    base = {}
    if "extends" in content:
        try:
            parent = _find_recipe(str(content.pop("extends")), path.parent, default)
        except InputError as error:
            raise InputError(f"Recipe {path}, `extends`: {error}") from None
        base = _read_recipe(parent, (*descendants, path), default)
    try:
        return _merge_recipes(base, migrate_recipe(content, base))
    except ValueError as error:
        raise InputError(f"Recipe {path}: {error}") from None


def _merge_recipes(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    # A section whose lines are all commented out is null.
    empty_sections = {key for key, value in overrides.items() if value is None and isinstance(base.get(key), dict)}
    overrides = {key: value for key, value in overrides.items() if key not in empty_sections}
    merged = base | overrides
    for key in base.keys() & overrides.keys():
        if isinstance(base[key], dict) and isinstance(overrides[key], dict):
            # A section with a different `kind` inherits no keys.
            is_same_kind = overrides[key].get("kind", base[key].get("kind")) == base[key].get("kind")
            merged[key] = _merge_recipes(base[key], overrides[key]) if is_same_kind else overrides[key]
    return merged
