"""Renders the OpenAPI schema as a static page, which loads no script, style sheet or font."""

import json
from typing import Any

from jinja2 import Environment

_TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ openapi.info.title }} API</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
  table { border-collapse: collapse; width: 100%; }
  th, td { border-top: 1px solid #ccc; padding: 0.3rem 0.6rem; text-align: left; vertical-align: top; }
</style>
</head>
<body>
{% macro render_type(schema) -%}
  {% if "$ref" in schema %}{% set name = schema["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
  {%- elif "anyOf" in schema %}
    {%- for option in schema.anyOf %}{{ render_type(option) }}{{ "" if loop.last else " or " }}{% endfor %}
  {%- elif "items" in schema %}array of {{ render_type(schema["items"]) }}
  {%- else %}{{ describe_scalar(schema) }}{% endif %}
{%- endmacro %}
{% macro render_content(message) -%}
  {% for media in message.get("content", {}).values() %}{{ render_type(media.schema) }}{% endfor %}
{%- endmacro %}
<h1>{{ openapi.info.title }} {{ openapi.info.version }}</h1>
<p>A subset of OpenAI's images API. This page is generated from <a href="openapi.json">openapi.json</a>.</p>
{% for path, operations in openapi.paths.items() %}{% for method, operation in operations.items() %}
<h2><code>{{ method | upper }} {{ path }}</code></h2>
<p>{{ operation.description }}
{% if operation.security %}It requires the header <code>Authorization: Bearer KEY</code>.{% endif %}</p>
<table>
{% if operation.requestBody %}<tr><th>Request body</th><td>{{ render_content(operation.requestBody) }}</td></tr>
{% endif %}
{% for status, response in operation.responses.items() %}
<tr><th>{{ "Other statuses" if status == "default" else status }}</th><td>{{ render_content(response) }}</td></tr>
{% endfor %}
</table>
{% endfor %}{% endfor %}
<h2>Schemas</h2>
{% for name, schema in openapi.components.schemas.items() %}
<h3 id="{{ name }}">{{ name }}</h3>
<table>
{% for field_name, field in schema.properties.items() %}
<tr><td><code>{{ field_name }}</code>{{ " (required)" if field_name in schema.get("required", []) }}</td>
<td>{{ render_type(field) }}</td><td>{{ field.description }}</td></tr>
{% endfor %}
</table>
{% endfor %}
</body>
</html>
"""


def _describe_scalar(schema: dict[str, Any]) -> str:
    if "const" in schema:
        return json.dumps(schema["const"])
    if "enum" in schema:
        return " or ".join(map(json.dumps, schema["enum"]))
    if "maximum" in schema:
        return f"{schema['type']} from {int(schema.get('minimum', 0))} to {int(schema['maximum'])}"
    if "maxLength" in schema:
        return f"string of up to {schema['maxLength']:,} characters"
    return schema.get("type", "any")


def render_docs_page(openapi: dict[str, Any]) -> str:
    template = Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE)
    return template.render(openapi=openapi, describe_scalar=_describe_scalar)
