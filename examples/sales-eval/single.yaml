# No planner: one ReAct task answers the whole question. Other settings match cortex.yaml.
agent:
  name: Sales analyst
  description: Answers questions about the sales of four furniture stores.
  execution_mode: static

llm_access:
  default:
    provider: anthropic
    model: claude-sonnet-5-5

tool_servers:
  sales:
    command: python
    args: [sales.py]

task_types:
  - name: answer
    description: Answer the whole request with the sales tools.
