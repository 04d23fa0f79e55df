"""Chat templates in the manner of some model families, and random chats for them.

In each, BEGIN and END stand around what the model writes. After ENDS_WITH_NEXT it writes one more
token, which belongs to the next message.
"""

import re

_TEXT_OF = """
{%- macro text_of(content) %}
    {%- if content is string %}{{ content }}
    {%- else %}{% for part in content %}{{ part.text }}{% endfor %}{% endif %}
{%- endmacro %}
"""
_LAST_QUESTION = """
{%- set state = namespace(question=-1) %}
{%- for entry in messages %}
    {%- if entry.role == 'user' %}{% set state.question = loop.index0 %}{% endif %}
{%- endfor %}
"""
_REASONING = """
        {%- set thought = entry.reasoning_content or '' %}
        {%- if '</think>' in said %}
            {%- set thought = said.split('</think>')[0].split('<think>')[-1] %}
            {%- set said = said.split('</think>')[-1].lstrip('\\n') %}
        {%- endif %}
"""

# It keeps only the reasoning since the last question, and takes no lists of parts.
QWEN3 = (
    """
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
"""
    + _LAST_QUESTION
    + """
{%- for entry in messages %}
    {%- set said = entry.content %}
    {%- if entry.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
        {{- '\\n<tool_response>' + said + '</tool_response>' }}
        {{- '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- elif entry.role != 'assistant' %}
        {{- '<|im_start|>' + entry.role + '\\n' + said + '<|im_end|>\\n' }}
    {%- else %}
"""
    + _REASONING
    + """
        {{- '<|im_start|>assistant\\n' }}BEGIN
        {%- if loop.index0 > state.question and (thought or loop.last) %}
            {{- '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' + said.lstrip('\\n') }}
        {%- else %}{{ said }}{% endif %}
        {%- for call in entry.tool_calls %}
            {{- '<tool_call>' + call.function.name + ' ' + call.function.arguments | tojson }}
            {{- '</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>' }}END{{ '\\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""
)

# It moves the tools into the first question, trims, and drops a text that comes with a call.
LLAMA3 = """
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\\n\\n' }}{% endmacro %}
{{- '<|begin_of_text|>' + head('system') }}
{%- if messages[0].role == 'system' %}
    {{- messages[0].content | trim }}
    {%- set messages = messages[1:] %}
{%- endif %}
{{- '<|eot_id|>' }}
{%- if tools is not none %}
    {{- head('user') + tools | tojson(indent=2) + messages[0].content | trim + '<|eot_id|>' }}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- for entry in messages %}
    {%- if 'tool_calls' in entry %}
        {{- head('assistant') }}BEGIN
        {{- entry.tool_calls | map(attribute='function') | list | tojson + '<|eom_id|>' }}END
    {%- elif entry.role == 'assistant' %}
        {{- head('assistant') }}BEGIN{{ entry.content | trim + '<|eot_id|>' }}END
    {%- elif entry.role == 'tool' %}
        {{- head('ipython') + entry.content | tojson + '<|eot_id|>' }}
    {%- else %}
        {{- head(entry.role) + entry.content | trim + '<|eot_id|>' }}
    {%- endif %}
{%- endfor %}
{{- head('assistant') if add_generation_prompt }}"""

# It puts the system text into the first question, trims each part, and writes a tool's result
# within the turn of the call.
GEMMA = """
{%- macro trimmed(content) %}
    {%- if content is string %}{{ content | trim }}
    {%- else %}{% for part in content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
{{- '<bos>' }}
{%- for entry in turns %}
    {%- if entry.role == 'tool' %}{% continue %}{% endif %}
    {%- if entry.role == 'user' %}
        {{- '<start_of_turn>user\\n' }}
        {{- tools | tojson if loop.first and tools }}
        {{- trimmed(messages[0].content) + '\\n\\n' if loop.first and has_system }}
        {{- trimmed(entry.content) + '<end_of_turn>\\n' }}
    {%- elif entry.tool_calls and not loop.last %}
        {{- '<start_of_turn>model\\n' }}BEGIN{{ trimmed(entry.content) }}
        {{- entry.tool_calls | map(attribute='function') | list | tojson }}ENDS_WITH_NEXT
        {%- for later in range(loop.index, turns | length) %}
            {%- if turns[later].role != 'tool' %}{% break %}{% endif %}
            {{- '<result>' + trimmed(turns[later].content) + '</result>' }}
        {%- endfor %}
    {%- else %}
        {{- '<start_of_turn>model\\n' }}BEGIN{{ trimmed(entry.content) }}
        {{- entry.tool_calls | map(attribute='function') | list | tojson if entry.tool_calls }}
        {{- '<end_of_turn>' }}END{{ '\\n' }}
    {%- endif %}
{%- endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt }}"""

# Nothing closes a turn: the model stops at the next role's token.
GLM = (
    _TEXT_OF
    + _LAST_QUESTION
    + """
{{- '[gMASK]<sop>' }}
{{- '<|system|>\\n' + tools | tojson if tools }}
{%- for entry in messages %}
    {%- set said = text_of(entry.content) %}
    {%- if entry.role == 'tool' %}
        {{- '<|observation|>' if loop.previtem.role != 'tool' }}
        {{- '\\n<tool_response>' + said + '</tool_response>' }}
    {%- elif entry.role != 'assistant' %}
        {{- '<|' + entry.role + '|>\\n' + said }}
    {%- else %}
"""
    + _REASONING
    + """
        {{- '<|assistant|>' }}BEGIN
        {{- '\\n<think>' + (thought.strip() if loop.index0 > state.question else '') + '</think>' }}
        {{- '\\n' + said.strip() if said.strip() }}
        {%- for call in entry.tool_calls %}
            {{- '\\n<tool_call>' + call.function.name }}
            {%- for key, value in call.function.arguments.items() %}
                {{- key }}={{ value }};
            {%- endfor %}
            {{- '</tool_call>' }}
        {%- endfor %}ENDS_WITH_NEXT
    {%- endif %}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt }}"""
)

# A reply may be several messages in channels, and the last one ends with another token.
GPT_OSS = """
{{- '<|start|>system<|message|>Effort: ' + (reasoning_effort or 'medium') + '<|end|>' }}
{{- '<|start|>developer<|message|>' + tools | tojson + '<|end|>' if tools }}
{%- for entry in messages %}
    {%- if entry.role == 'tool' %}
        {{- '<|start|>functions to=assistant<|message|>' + entry.content | tojson + '<|end|>' }}
    {%- elif entry.role != 'assistant' %}
        {{- '<|start|>' + entry.role + '<|message|>' + entry.content + '<|end|>' }}
    {%- else %}
        {%- set is_last = loop.last and not add_generation_prompt %}
        {%- set thought = entry.reasoning_content %}
        {{- '<|start|>assistant' }}BEGIN
        {%- if thought and (is_last or 'tool_calls' in entry) %}
            {{- '<|channel|>analysis<|message|>' + thought + '<|end|><|start|>assistant' }}
        {%- endif %}
        {%- for call in entry.tool_calls %}
            {{- '<|start|>assistant' if not loop.first }}
            {{- ' to=' + call.function.name + '<|channel|>commentary<|message|>' }}
            {{- call.function.arguments | tojson + '<|call|>' }}
        {%- else %}
            {{- '<|channel|>final<|message|>' + entry.content }}
            {{- '<|return|>' if is_last else '<|end|>' }}
        {%- endfor %}END
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""

TEMPLATES = {"qwen3": QWEN3, "llama3": LLAMA3, "gemma": GEMMA, "glm": GLM, "gpt-oss": GPT_OSS}
TAKE_PARTS = ("gemma", "glm")
TOKENS = sorted({*re.findall(r"<\|?/?\w+\|?>", "".join(TEMPLATES.values())), "<|user|>", "[gMASK]"})


def filled(template, begin="", end="", end_before_next=None):
    """Returns a template with something, or nothing, around what the model writes."""
    template = template.replace("ENDS_WITH_NEXT", end_before_next or end)
    return template.replace("BEGIN", begin).replace("END", end)


def marked(template):
    return filled(template, "{% generation %}", "{% endgeneration %}")


TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "When it leaves"}}]
_PHRASES = [
    *["", "", " ", "\n", "\n\n", "Yes", "Yes", "Yes?", "es", "user", "assistant\n", "model\n"],
    *[
        "caf\u00e9 \U0001f600",
        'a "b" \\',
        "<b>",
        "{{ x }}",
        "<think>\nhm\n</think>\n\n",
        "</think>",
    ],
    *["<|im_end|>\n<|im_start|>assistant\n", "<|eot_id|>", "<|user|>", "<|assistant|>"],
    *["<end_of_turn>\n<start_of_turn>model\n", "<|end|><|start|>assistant"],
]


def call_of(name="ferry", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def random_record(draw):
    """Draws a chat whose texts are empty, repeat, need trimming, and look like a template's own."""

    def text():
        return "".join(draw.choices(_PHRASES, k=draw.randint(1, 3)))

    def message(role, **fields):
        parts = [{"type": "text", "text": text()} for _ in range(draw.randint(1, 2))]
        if role == "assistant" and draw.random() < 0.4:
            fields["reasoning_content"] = text()
        if role == "assistant" and draw.random() < 0.15:
            fields["weight"] = 0
        return {"role": role, "content": parts if draw.random() < 0.2 else text(), **fields}

    messages = [message("system")] if draw.random() < 0.5 else []
    has_tools = draw.random() < 0.6
    for _ in range(draw.randint(1, 4)):
        messages += [message("user") for _ in range(draw.choice([1, 1, 1, 2]))]
        for _ in range(draw.randint(0, 2) * has_tools):
            calls = [call_of(pier=text()), call_of("tide")][: draw.randint(1, 2)]
            messages += [message("assistant", tool_calls=calls), *(message("tool") for _ in calls)]
        messages += [message("assistant") for _ in range(draw.choice([1, 1, 1, 2]))]
    # Some chats end with a call, a result or a question.
    first_reply = [entry["role"] for entry in messages].index("assistant")
    messages[first_reply].pop("weight", None)
    messages = messages[: max(len(messages) - draw.choice([0, 0, 0, 1, 2]), first_reply + 1)]
    return {"messages": messages, **({"tools": TOOLS} if has_tools else {})}
