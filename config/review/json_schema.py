"""The policy's JSON Schema, for editors. `policy check` knows more, such as which names exist."""

import json

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from keyhatch.config.schema import Document


class _AsWritten(GenerateJsonSchema):
    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        """One value stands for a list of one."""
        array = super().tuple_schema(schema)
        return {"anyOf": [array["items"], array]}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Defaults are given in words, since most are not values that one could write."""
        return self.generate_inner(schema["schema"])


def policy_schema() -> str:
    schema = Document.model_json_schema(schema_generator=_AsWritten)
    header = {"$schema": _AsWritten.schema_dialect, "title": "keyhatch policy"}
    return json.dumps(header | schema | header | {"patternProperties": {"^x-": {}}}, indent=2) + "\n"
