"""This extension tells Griffe, which reads the source for mkdocstrings, about the library's conventions."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def as_parameter(field: griffe.Attribute) -> griffe.Parameter:
    """Return the constructor's parameter for a field, which may be declared by a call such as `static(default=1)`."""
    default = field.value
    if isinstance(default, griffe.ExprCall):
        default = next((option.value for option in default.arguments if option.name == "default"), None)
    kind = griffe.ParameterKind.positional_or_keyword
    return griffe.Parameter(field.name, annotation=field.annotation, kind=kind, default=default)


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Put a docstring's examples in code fences, since Markdown would take `>>>` for a quotation."""
        if obj.docstring is not None:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Make a constructor from a class's fields, if it has none of its own and its docstring lists arguments.

        A result's docstring lists attributes instead, since only the library calls its constructor.
        """
        # Griffe would make one for every dataclass, even a result, and none for a pytree or a named tuple.
        cls.decorators = []
        if "__init__" not in cls.members and cls.docstring is not None and "\nArgs:\n" in cls.docstring.value:
            fields = [field for field in cls.attributes.values() if "instance-attribute" in field.labels]
            parameters = [as_parameter(field) for field in fields if field.annotation is not None]
            instance = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
            cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(instance, *parameters)))
