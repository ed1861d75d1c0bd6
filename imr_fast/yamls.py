"""Reading settings from YAML."""

from typing import Any

import yaml

from imr_fast.errors import InputError


class _EachOnce(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.MarkedYAMLError(
                problem=f"{twice} is set twice", problem_mark=node.start_mark
            )
        return super().construct_mapping(node, deep)


def parse(text: str | bytes, where: object, *, is_foreign: bool = False) -> dict[str, Any]:
    """A name may not stand twice, except in another program's file, which takes the last."""
    try:
        content = yaml.load(text, yaml.SafeLoader if is_foreign else _EachOnce)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{where}: cannot be read as YAML: {cause}") from error
    if not isinstance(content, dict):
        raise InputError(f"{where}: expected lines of the form `name: value`")
    return {str(name): value for name, value in content.items()}
