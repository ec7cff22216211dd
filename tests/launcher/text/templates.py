"""Chat templates that treat tools and reasoning as the real ones of their family do, with the same quirks."""

QWEN = """
{%- if tools %}<|im_start|>system{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + ' ' + m.content.split('</think>')[-1] }}
  {%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant
{%- if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"""

# Hermes has a second template for tools. Its first knows nothing of them.
HERMES_PLAIN = "{% for m in messages %}{{ m.role + ' ' + m.content }}{% endfor %}"
HERMES_TOOLS = """
{%- for tool in tools %}{% set f = tool.function %}
  {{- f.name + '(' + f.parameters.properties | join + ') - ' + f.description }}
{%- endfor %}
{%- for m in messages %}{{ m.content or '' }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}"""

LLAMA = """
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start_header_id|>{{ m.role }}
  {%- if 'tool_calls' in m %}{% set call = m.tool_calls[0].function -%}
    {"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
  {%- else %}{{ m.content }}{% endif %}
{%- endfor %}"""

# DeepSeek's list no tools, take arguments as a text, and show a call only where the content is null.
_DEEPSEEK = """
{%- for m in messages %}
  {%- if m.content is none %}<｜tool▁calls▁begin｜>
    {%- for call in m.tool_calls %}<｜tool▁call▁begin｜>{{ CALL }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>
  {%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}
{%- endfor %}<think>
"""
R1 = _DEEPSEEK.replace(
    "CALL", r"'function<｜tool▁sep｜>' + call.function.name + '\n```json\n' + call.function.arguments + '\n```'"
)
V3_1 = _DEEPSEEK.replace("CALL", "call.function.name + '<｜tool▁sep｜>' + call.function.arguments")
