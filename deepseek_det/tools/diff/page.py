"""A comparison as one HTML page, which loads nothing and runs nothing."""

import jinja2

from ...logs import one_line
from .comparison import Comparison

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>deepseek-det diff</title>
<style>
:root { color-scheme: light dark; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h3 { font-size: 1rem; border-top: 1px solid #8886; padding-top: 1rem; }
pre, code { font: 14px/1.5 monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
th, td { text-align: left; vertical-align: top; padding: 0.1rem 1rem 0.1rem 0; }
.A { background: #e6770044; }
.B { background: #0077e644; }
</style>
<h1>Two transcripts</h1>
<pre>{% for name in names %}{{ name }}
{% endfor %}</pre>
{% for line in summary %}<p>{{ line }}</p>{% endfor %}
<h2>Setup</h2>
<pre>{% for line in setup %}{{ line }}
{% else %}Nothing differs.{% endfor %}</pre>
{% if differences %}<h2>Answers</h2>{% endif %}
{% for item in differences %}
<h3>{{ item.title }}</h3>
<table>
<tr><th>Prompt<td><code>{{ item.prompt }}</code>
{% for branch in item.branches %}{% set side = loop.cycle("A", "B") %}
<tr><th>{{ side }}
<td><code>{{ item.shared }}<span class="{{ side }}">{{ branch.text }}</span></code>
<td>{{ branch.token }}
{% endfor %}
</table>
{% for note in item.notes %}<p>{{ note }}</p>{% endfor %}
{% endfor %}
</html>
"""


def as_page(comparison: Comparison) -> str:
    """Render the page. Invisible characters are spelled out, since one may be the difference."""
    environment = jinja2.Environment(autoescape=True, finalize=lambda text: one_line(str(text)))
    return environment.from_string(_PAGE).render(comparison._asdict())
