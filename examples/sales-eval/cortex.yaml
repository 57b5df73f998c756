# A planner splits each question into lookup tasks. single.yaml uses one task per question.
agent:
  name: Sales analyst
  description: Answers questions about the sales of four furniture stores.

llm_access:
  default:
    provider: anthropic
    model: claude-sonnet-5-5

tool_servers:
  sales:
    command: python
    args: [sales.py]

task_types:
  - name: look_up
    description: Look up one figure with the sales tools.
