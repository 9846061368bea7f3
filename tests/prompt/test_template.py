"""The constructs that published chat templates use, rendered by us and by transformers."""
# ruff: noqa: E501

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rbln_cli import RequestError
from rbln_cli.prompt.template import ChatTemplate

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
MESSAGES = [
    {"role": "system", "content": " Be <b>brief</b> & 'kind'.\n"},
    {"role": "user", "content": "{{ 1 + 1 }} 猫\r\n"},
    {"role": "assistant", "content": "<think>\nHm.</think>\n\nTwo."},
    {"role": "user", "content": "Why?"},
]
TEMPLATES = {
    "blocks on their own lines": "  {% for m in messages %}\n\t{% if m %}\n {{ m.role }}\n {% endif %}\n{% endfor %}\n",
    "whitespace marks": "a \n{%- if true +%}\n  {%+ if true -%}\n b {#- c #}\n{% endif %}{% endif %}\n\n",
    "line endings": "a\r\n{% if true %}\r\nb\r{% endif %}\r\n",
    "tojson": "{{ messages | tojson }}{{ messages[1] | tojson(indent=2, sort_keys=true) }}",
    "tojson by position": "{{ messages[1] | tojson(true, none, (',', ':'), true) }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
    "a namespace, backwards": "{% set n = namespace(at=0) %}{% for m in messages[::-1] %}{% set n.at = loop.revindex0 %}{% endfor %}{{ n.at }}",
    "string methods": "{{ messages[2].content.split('</think>')[-1].lstrip('\\n') }}{{ messages[0]['content'] | trim | upper }}",
    "selection": "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|') }}",
    "what is undefined": "{{ tools is none }}{{ documents }}{{ enable_thinking is defined }}{{ date_string | default('x') }}{{ messages[0].name }}",
    "tokens and the prompt": "{{ bos_token + eos_token }}{{ add_generation_prompt }}",
    "the date": "{{ strftime_now is defined }}{{ strftime_now('%Y') | length }}",
    "generation": "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {% endgeneration %}\n{% endfor %}",
    "a macro that sees a token": "{% macro end(m) %}{{ m.role | capitalize }}{{ eos_token }}{% endmacro %}{{ end(messages[0]) }}",
}  # fmt: skip


@pytest.mark.parametrize("name", TEMPLATES)
def test_it_renders_as_transformers_does(name):
    options = {"chat_template": TEMPLATES[name], "add_generation_prompt": True, **TOKENS}
    (theirs,), _ = render_jinja_template([MESSAGES], **options)
    assert ChatTemplate(TEMPLATES[name], TOKENS).render(MESSAGES) == theirs != ""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ strftime_now.__globals__['datetime'] }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ range(10**9) | list }}", "too big"),
    ],
)
def test_it_stays_in_its_sandbox(source, cause):
    with pytest.raises(RequestError, match=cause):
        ChatTemplate(source, TOKENS).render(MESSAGES)
