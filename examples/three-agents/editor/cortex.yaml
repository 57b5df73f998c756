# Calls a researcher agent, passes its findings to a reviewer agent, and combines both outputs.
#   cortex run --config examples/three-agents/editor/cortex.yaml "Why do tides differ by coast?"
# Both agents run as stdio subprocesses. To deploy them separately, replace `command` with `url`.
agent:
  name: Editor
  description: Writes a short, checked explanation.
  execution_mode: static

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

tool_servers:
  researcher:
    command: cortex
    args: [publish, mcp, --stdio, --config, ../researcher/cortex.yaml]
    env: &keys {ANTHROPIC_API_KEY: "${ANTHROPIC_API_KEY:-}"}
  reviewer:
    command: cortex
    args: [publish, mcp, --stdio, --config, ../reviewer/cortex.yaml]
    env: *keys

task_types:
  - name: research
    tool: researcher
    tool_servers: [researcher]
    arguments: {request: "{{ request }}"}
  - name: review
    tool: reviewer
    tool_servers: [reviewer]
    arguments: {request: "{{ deps.research }}"}
    depends_on: [research]
