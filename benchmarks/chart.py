"""Renders the CPU results of `benchmarks.compare` as an SVG bar chart for light and dark pages."""

from jinja2 import Template

HEADINGS = {"direct": "Calling the model directly", "litellm": "Through litellm"}
SVG_TEMPLATE = Template(
    """\
{% set left, longest, row = 170, 490, 28 %}
{% set height = 30 + groups | length * 38 + bar_count * row %}
<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{{ height }}" role="img"
  viewBox="0 0 720 {{ height }}" font-family="system-ui, sans-serif" font-size="14" fill="#767c85">
<title>{{ title }}</title>
<text y="18" font-size="16" font-weight="600">{{ title }}</text>
{% set at = namespace(y=30) %}
{% for heading, systems in groups.items() %}
{% set at.y = at.y + 38 %}
<text x="{{ left }}" y="{{ at.y - 10 }}" font-weight="600">{{ heading }}</text>
{% for name, system in systems %}
{% set width = (longest * system.cpu_ms / max_cpu_ms) | round(1) %}
{% set is_cortex = name == "cortex" %}
<g transform="translate({{ left }} {{ at.y }})"
  {%- if is_cortex %} fill="#2f7de1" font-weight="600"{% endif %}>
  <text x="-10" y="15" text-anchor="end">{{ system.label }}</text>
  <rect width="{{ width }}" height="20" rx="2" opacity="{{ 1 if is_cortex else 0.55 }}"/>
  <text x="{{ width + 8 }}" y="15">{{ system.cpu_ms | round | int }}</text>
</g>
{% set at.y = at.y + row %}
{% endfor %}
{% endfor %}
</svg>
""",
    autoescape=True,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render_svg(results):
    groups = {
        HEADINGS[transport]: sorted(systems.items(), key=lambda item: item[1]["cpu_ms"])
        for transport, systems in results.items()
    }
    cpu_times = [system["cpu_ms"] for systems in results.values() for system in systems.values()]
    title = "CPU per session, in ms (less is better)"
    return SVG_TEMPLATE.render(
        title=title, groups=groups, bar_count=len(cpu_times), max_cpu_ms=max(cpu_times)
    )
