"""Small templates that try Jinja's tests and filters and Python's methods, and the data that they see."""

from itertools import product
from typing import Any

DATA: dict[str, Any] = {
    "text": ' Où est l\'"été", <b>&/b?\n',
    "empty": "",
    "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "c", "a"],
    "schema": {"type": "array", "items": {"type": "number", "minimum": 0.5}, "keys": None, "get": 2},
    "people": [{"name": "Zoë", "age": 30}, {"name": "al", "age": 4}, {"name": "Bo", "age": 30, "pet": None}],
}
VALUES = ["none", "missing", "1", "-7", "2.5", "text", "empty", "[]", "numbers", "(1, 2)", "{}", "schema"]

TESTS = "boolean callable defined false float integer iterable lower mapping none number sequence string true undefined"
FILTERS = """
abs; capitalize; center(9); count; default('x'); default('x', true); default(default_value='x', boolean=true); dictsort
e; escape; first; float; float(1.5); indent; int; int(4); int(default=4); items | list; join; join(', '); join(d='-')
last; length; list; lower; map('string') | list; max; min; reject | list; replace('e', 'E'); reverse | list; round
safe; select | list; select('string') | list; sort; string; sum; title; trim; unique | list; upper; wordcount
"""
EXPRESSIONS = """
tools is iterable and tools | length > 0; text is upper; 6 is divisibleby 3; 3 is odd; 3 is even; 1 is in numbers
none is sameas none; 1 is eq 1.0; 1 is ne 2; 1 is lt 2; 'trim' is filter; 'odd' is test; range is callable
text | trim(' \\n?'); text | replace('t', 'T', 1); text | truncate(12); text | truncate(12, true, '…', 0)
'a\\nb\\n\\nc' | indent(2, true); 'a\\n\\nb' | indent('> ', blank=true); 'a\\nb' | indent(width=1, first=true)
'%s is %d, %.2f' | format('a', 2, 0.125); '{} {x} {:>4}'.format(1, 'a', x='b')
'12' | int; ' 12 ' | int; '1.9' | int; '1e3' | float; 'ff' | int(0, 16); 0.125 | round(2); 3.5 | round
2.1 | round(0, 'ceil')
people | map(attribute='name') | join(', '); people | join(',', attribute='name'); people | sum(attribute='age')
people | map(attribute='pet', default='-') | list; people | selectattr('pet', 'defined') | list; numbers | sum(start=2)
people | selectattr('age', 'equalto', 30) | list; people | rejectattr('age', 'in', [4]) | map(attribute='name') | list
people | sort(attribute='name'); people | sort(attribute='age,name', reverse=true); words | sort; words | sort(true)
people | max(attribute='age'); people | min(attribute='age'); words | max; words | min; words | unique | list
people | unique(attribute='age') | list; people | groupby('age') | map('first') | list; numbers | batch(3, 0) | list
numbers | slice(3) | list; schema | dictsort(true) | map('first') | list; schema | tojson; schema | tojson(false, 2)
schema | tojson(indent='\\t'); numbers | map('tojson') | join; {1: none, none: 2.0} | tojson; (1, 'a') | tojson
schema.items() | list; schema.keys() | list; schema.values() | list; schema.get('type'); schema.get('x')
schema.get('x', 1)
schema['items']; schema.copy(); numbers.copy(); numbers.index(2); numbers.count(1); 'type' in schema; 'a' in missing
dict(a=1, b=2); dict(schema, a=1).a; [1e-7, 1e16, 'a\\'b', none]; 'a' ~ none ~ true ~ 1.0 ~ missing
{'a': (1e-7,)} | string
numbers + [1]; numbers * 2; numbers[1:]; numbers[::-1]; numbers[-1]; numbers[9]; numbers.0; text[1:4]; text[-2]
text[::-1]
7 // 2; -7 // 2; -7 % 3; 7 / 2; 4 / 2; 2 ** 10; 1 < 2 < 3; true + 1; 1 == true; [1] == (1,); none or 'x'; 0 and 1
'a' 'b'
'x' if false; range(1, 7, 2) | list; '\\u00e9\\x41\\t\\101'; missing == none; not missing; text | safe + '<'
'<' + text | safe
text.split(); text.split(' '); text.split('t', 1); text.split(none, 1); text.split('t', maxsplit=1)
text.split(maxsplit=1)
text.rsplit('t', 1); text.rsplit(none, 1); text.rsplit(); text.rsplit('t'); text.partition('t'); text.rpartition('t')
text.partition('x'); text.rpartition('x'); text.strip(); text.lstrip(' O'); text.rstrip('\\n?'); text.strip(none)
text.removeprefix(' O'); text.removesuffix('\\n'); text.startswith((' O', 'x')); text.endswith('\\n')
text.startswith('O', 1)
text.find('t'); text.find('t', 8); text.find('t', 0, 3); text.rfind('t'); text.rfind('t', 0, -9); text.index('t')
text.rindex('t')
text.count('t'); text.count('t', 8); text.replace('t', ''); text.replace('t', 'T', 1); text.title(); text.capitalize()
text.upper(); text.lower(); text.casefold(); 'a\\r\\nb\\rc\\n'.splitlines(); 'a\\r\\nb\\rc'.splitlines(true)
'7'.zfill(3); '-7'.zfill(4); 'é'.ljust(3); 'é'.rjust(3, '.'); 'ab'.center(5, '*'); 'a'.center(4); ', '.join(words)
'12'.isdigit(); '12'.isdecimal(); '½'.isdigit(); 'a1'.isalnum(); 'é'.isalpha(); ' '.isspace(); 'Ab'.istitle()
"""
STATEMENTS = [
    "{% for x in numbers if x > 1 %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.length }}{% else %}-{% endfor %}",
    "{% for x in numbers %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}"
    "{{ loop.changed(x) }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for c in 'é!' %}{{ c }},{% endfor %}",
    "{% for x in numbers %}{% if x == 1 %}{% continue %}{% endif %}{{ x }}{% if x == 2 %}"
    "{% break %}{% endif %}{% endfor %}",
    "{% for key, value in schema | items %}{{ key }}={{ value }};{% endfor %}",
    "{% set a = 1 %}{% for x in numbers %}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}",
    "{% set a, b = 1, 2 %}{% set c = a, b %}{% set (d, e) = c %}{{ c }}{{ e }}",
    "{% set ns = namespace(all=[]) %}{% for x in people %}{% set ns.all = ns.all + [x] -%} {% endfor %}{{ ns.all }}",
    "{% set ns = namespace(a=1, b=2) %}{% set ns.a = ns.b if ns.a else 0 %}{{ ns.a }}{{ ns.c is defined }}",
    "{% set a | replace('a', new='b') %} a {% endset %}{{ a }}{% filter upper %}a{% endfilter %}",
    "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ caller() if caller }}{% endmacro %}{{ m(1) | length }}"
    "{% call m(b=1, a=0) %}c{% endcall %}",
    "{% macro m() %}{% endmacro %}{{ m is callable }}",
    "a\n  {{ '<' | safe + '<' }}\n b {{- '<' + '>' | safe -}} \n c {{ '<' | safe ~ '<' + '>' }}",
    "{% with a = 1 %}{{ a }}{% endwith %}{% raw %}{{ a }}{% generation %}{% endraw %}{# {{ a }} #}",
    "a\n  {%+ if true +%}\n b {#- c -#} \n  {% endif %}\n{%generation%}d{%-  endgeneration  -%} e\n",
]


def _listed(text: str) -> list[str]:
    return [item for line in text.strip().splitlines() for item in line.split("; ")]


def cases() -> list[str]:
    """Jinja itself refuses some of them."""
    tested = [f"{value} is {test}" for value, test in product(["true", *VALUES], TESTS.split())]
    filtered = [f"({value}) | {applied}" for value, applied in product(VALUES, _listed(FILTERS))]
    return [f"{{{{ {expression} }}}}" for expression in [*tested, *filtered, *_listed(EXPRESSIONS)]] + STATEMENTS
