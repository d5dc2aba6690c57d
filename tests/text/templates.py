"""Small chat templates, one for each way of writing calls and thinking, with the refusals of the real ones."""

OPENING = "{{ tools | tojson if tools }}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant: SWITCH{% endif %}"
THINK_SWITCH = (
    "{% if enable_thinking is defined %}{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}"
)
THINK = "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content }}"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
NEWLINE = "{{ '\n' }}"
ALTERNATE = """{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- endfor %}"""
NINE = "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def each_call(body, between="", before="", after=""):
    loop = "{% for c in m.tool_calls %}" + body + "{{ " + repr(between) + " if not loop.last }}{% endfor %}"
    return "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"


def each_argument(body):
    return "{% for k, v in c.function.arguments.items() %}" + body + "{% endfor %}"


def template(calls, opening=OPENING, thought=THINK, switch=THINK_SWITCH):
    turn = "<|im_start|>{{ m.role }}: " + thought + "{{ '' + m.content }}" + calls + "<|im_end|>"
    text = opening + "{% for m in messages %}" + turn + "{% endfor %}" + PROMPT.replace("SWITCH", switch)
    return text.replace("%}\n<", "%}" + NEWLINE + "<")  # Jinja would drop a newline after a block


OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON + "}"
SECTION = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
STRING_ARGUMENTS = "{{ '' + c.function.arguments }}"
MISTRAL = {
    "opening": ALTERNATE + OPENING,
    "thought": "{{ '[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content }}",
    "switch": "",
}
HARMONY = """{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}
{%- for m in messages %}
{%- if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ '' + m.content }}<|end|>
{%- else %}
{%- if m.reasoning_content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>{% endif %}
{%- if m.tool_calls %}{% set c = m.tool_calls[0].function -%}
<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ '' + m.content }}<|return|>{% endif %}
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""

# A name is the format, and after a hyphen its variant.
TEMPLATES = {
    "json": template(each_call("<tool_call>\n" + OBJECT + "\n</tool_call>", "\n")),
    "json-list": template(each_call(OBJECT.replace("{", "{{ '{' }}", 1), ", ", "<CALLS>[", "]</CALLS>")),
    "xml": template(
        each_call(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "llama3": template(each_call(OBJECT.replace("{", "{{ '{' }}", 1).replace('"arguments"', '"parameters"'), "; ")),
    "deepseek": template(
        each_call(
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n{STRING_ARGUMENTS}\n```<｜tool▁call▁end｜>",
            "\n",
            **SECTION,
        ),
        opening="",
    ),
    "deepseek-bare": template(
        each_call(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{STRING_ARGUMENTS}<｜tool▁call▁end｜>", **SECTION),
        opening="",
    ),
    "invoke": template(
        each_call(
            f'<｜DSML｜invoke name="{NAME}">\n'
            + each_argument(
                '<｜DSML｜parameter name="{{ k }}" string="{{ v is string | tojson }}">'
                + VALUE
                + "</｜DSML｜parameter>\n"
            )
            + "</｜DSML｜invoke>\n",
            before="{{ '\n\n' }}<｜DSML｜tool_calls>\n",
            after="</｜DSML｜tool_calls>",
        )
    ),
    "mistral": template(each_call(f"{NINE}[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}"), **MISTRAL),
    "mistral-list": template(each_call(NINE + OBJECT, ", ", "[TOOL_CALLS][", "]"), **MISTRAL),
    "gemma4": template(
        each_call("<|tool_call>call:" + NAME + "{{ value(c.function.arguments) }}<tool_call|>"),
        opening=GEMMA_VALUE + OPENING,
        thought="{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' if m.reasoning_content }}",
        switch="{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}",
    ),
    "glm": template(
        each_call(
            f"<tool_call>{NAME}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
            + "</tool_call>"
        )
    ),
    "kimi": template(
        each_call(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
            before="<|tool_calls_section_begin|>",
            after="<|tool_calls_section_end|>",
        )
    ),
    "harmony": HARMONY,
}
# These have no format of calls that we read. The first two hold text that looks like one.
OTHER_TEMPLATES = {
    "wrapped": template(each_call("<|function_call|>" + OBJECT)),
    "function tags": template(each_call(f"<function={NAME}>{JSON}</function>"), opening="{# <tool_call> #}" + OPENING),
    "user and model": template(
        "{{ raise_exception('no such role') if m.role not in ['user', 'assistant'] }}", ALTERNATE, "", ""
    ),
    "marked answer": template(
        "{{ '</reply>' if m.role == 'assistant' }}",
        thought="{{ '<mull>' + m.reasoning_content + '</mull>' if m.reasoning_content }}"
        "{{ '<reply>' if m.role == 'assistant' }}",
        switch="",
    ),
}
